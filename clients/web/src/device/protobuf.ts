/** Just enough of Protocol Buffers for Flower's few messages, by the numbers of their fields. */
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { utf8, type Bytes } from "../bytes";

/** A number is a double, a bigint a uint64, and bytes may be another message. */
export type Field = [number, string | Bytes | bigint | number | boolean];

export function encode(...fields: Field[]): Bytes {
  const writer = new BinaryWriter();
  for (const [number, value] of fields) {
    if (typeof value === "number") writer.tag(number, WireType.Bit64).double(value);
    else if (typeof value === "bigint") writer.tag(number, WireType.Varint).uint64(value);
    else if (typeof value === "boolean") writer.tag(number, WireType.Varint).bool(value);
    else {
      const bytes = typeof value === "string" ? utf8(value) : value;
      writer.tag(number, WireType.LengthDelimited).bytes(bytes);
    }
  }
  return writer.finish();
}

/** A message that has been read. A field that is absent has its type's zero. */
export class Decoded {
  private readonly fields = new Map<number, Uint8Array>(); // the last of each, still encoded

  constructor(message: Uint8Array) {
    const reader = new BinaryReader(message);
    while (reader.pos < reader.len) {
      const [number, type] = reader.tag();
      this.fields.set(number, reader.skip(type, number));
    }
  }

  has = (number: number): boolean => this.fields.has(number);
  uint64 = (number: number): bigint => BigInt(this.reader(number)?.uint64() ?? 0);
  double = (number: number): number => this.reader(number)?.double() ?? 0;
  string = (number: number): string => this.reader(number)?.string() ?? "";
  message = (number: number): Decoded => new Decoded(this.reader(number)?.bytes() ?? utf8(""));

  private reader(number: number): BinaryReader | undefined {
    const encoded = this.fields.get(number);
    return encoded && new BinaryReader(encoded);
  }
}
