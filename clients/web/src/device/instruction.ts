/** Reading the server's instruction and its model. fedpriv/federation/wire.py names the fields. */
import { concat, type Bytes } from "../bytes";
import { readDescription, sizes, sum, type Model } from "../model/model";
import type { Recipe } from "../model/training";
import type { Connection } from "./connection";

export interface FtrlStep {
  id: string;
  step: number;
  noise_multiplier: number;
  min_separation: number;
  max_participations: number;
}

export interface Instruction {
  records: {
    protocol?: { version: number };
    greeting?: { task: string; sizes: number[] };
    shard?: Recipe & { task: string };
    noise?: { noise_multiplier: number };
    terms?: { clip_norm?: number; noise_multiplier: number };
    ftrl?: FtrlStep;
    hooks?: object;
    helper?: { public_key: string };
    masks?: { description: string; step: number; count_share: number; training_seconds: number };
  };
  weights: Float32Array<ArrayBuffer>;
}

const HOOKS = ["client_optimizer", "local_update", "update_transform"];

/** Say whether a greeting or an instruction names steps of training that this client lacks. */
export const needsHooks = ({ records }: Instruction): boolean =>
  HOOKS.some((name) => name in { ...records.hooks, ...records.shard });

export async function fetchInstruction(connection: Connection, name: string): Promise<Instruction> {
  const about = parse(await connection.download(name)) as Pick<Instruction, "records"> & {
    version: number;
    model: string | null;
    tensors: string[];
  };
  if (about.version !== 1) throw new Error("The server is newer than this client.");
  const file = about.model === null ? undefined : await connection.download(about.model);
  const weights = file ? readWeights(file, about.tensors) : new Float32Array();
  return { records: about.records, weights };
}

/** Return an instruction's model, or throw if this client cannot use it. */
export function modelOf({ records, weights }: Instruction): Model {
  const description = readDescription(records.shard?.task);
  if (weights.length !== sum(sizes(description.shape))) {
    throw new Error("The server's model does not fit its own description.");
  }
  return { ...description, weights };
}

/** Join the float32 tensors of a safetensors file, which is a JSON header and then raw bytes. */
function readWeights(file: Bytes, names: string[]): Float32Array<ArrayBuffer> {
  const first = 8 + Number(new DataView(file.buffer).getBigUint64(0, true));
  const header = parse(file.subarray(8, first)) as Record<
    string,
    { dtype: string; data_offsets: [number, number] }
  >;
  const floats = names.map((name) => header[name]).filter(({ dtype }) => dtype === "F32");
  const parts = floats.map(({ data_offsets: [from, to] }) =>
    file.subarray(first + from, first + to),
  );
  return new Float32Array(concat(...parts).buffer);
}

const parse = (json: Bytes): unknown => JSON.parse(new TextDecoder().decode(json));
