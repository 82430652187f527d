/** Uploading one reply over Flower's Fleet API. fedpriv/federation/link/turn.py is its twin. */
import { concat, randomBytes, sha256, toHex, utf8, type Bytes } from "../bytes";
import { sleep } from "../chance";
import type { Connection } from "./connection";
import { publicPem } from "./identity";
import { Decoded, encode, type Field } from "./protobuf";

export interface Reply {
  version: number;
  state?: string; // the answer to a greeting
  update?: Bytes;
  seed?: Bytes; // of its mask, sealed to the helper
  weight?: number;
  within?: boolean;
}

const TURN_HEARTBEAT = 31; // which tells the server that this is no SuperNode
const SUPERLINK = 1n;
const PIECE_BYTES = 2 ** 19;
const WAITS = [0.6, 0.6, 1, 1, 2, 2, 4, 4]; // seconds before each look for the server's message
const TRIES_A_PIECE = 4;
// The numbers of the fields of Flower's Metadata.
const [RUN, ID, SENDER, RECEIVER, REPLY_TO, GROUP, TTL, TYPE, CREATED] = [
  1, 2, 3, 4, 5, 6, 7, 8, 9,
];

/** Resolve once the SuperLink has the whole reply. Nothing more is needed of the device then. */
export async function deliver(
  connection: Connection,
  call: string,
  reply: Reply,
  stop: AbortSignal,
): Promise<void> {
  const post = async (method: string, ...fields: Field[]) =>
    new Decoded(await connection.post(`/v1/fleet/${method}`, encode(...fields), stop));
  const key = await publicPem(connection.key);
  const nodeId = (await post("activate-node", [1, key], [2, TURN_HEARTBEAT])).uint64(1);
  const node: Field = [1, encode([1, nodeId])];

  const asked = await awaitMessage(() => post("pull-messages", node), call);
  const pieces = inPieces(reply);
  const names = await Promise.all(pieces.map(sha256));
  // The server reads only the pieces, so the two objects above them need just their names.
  const [root, records] = [toHex(randomBytes(32)), toHex(randomBytes(32))];
  const leaves = names.map((name): Field => [2, encode([1, name])]);
  const tree = encode([1, root], [2, encode([1, records], ...leaves)]);
  const now = connection.now();
  const head = encode(
    [RUN, asked.uint64(RUN)],
    [ID, root],
    [SENDER, nodeId],
    [RECEIVER, SUPERLINK],
    [REPLY_TO, asked.string(ID)],
    [GROUP, call],
    [TTL, asked.double(CREATED) + asked.double(TTL) - now - 1],
    [TYPE, "train"],
    [CREATED, now],
  );
  const accepted = await post("push-messages", node, [2, encode([1, head], [2, ""])], [3, tree]);
  if (!accepted.has(3)) throw new Error("The server has not taken the reply.");

  for (const [place, piece] of pieces.entries()) {
    const about: Field[] = [node, [2, asked.uint64(RUN)], [3, names[place]]];
    await pushPiece(() => post("push-object", ...about, [4, piece], [5, accepted.string(4)]));
  }
}

async function awaitMessage(pull: () => Promise<Decoded>, call: string): Promise<Decoded> {
  for (const seconds of WAITS) {
    await sleep(seconds);
    const head = (await pull()).message(2).message(1);
    if (head.string(GROUP) === call) return head;
  }
  throw new Error("The server has not asked for this device's reply.");
}

/** Send one piece. A lost connection costs only this piece, and not those before it. */
async function pushPiece(push: () => Promise<Decoded>): Promise<void> {
  for (let tries = 1; ; tries++) {
    let stored;
    try {
      stored = (await push()).has(1);
    } catch (error) {
      if (tries === TRIES_A_PIECE) throw error;
      await sleep(tries);
      continue;
    }
    // A later try is refused too if an earlier one arrived, and only its answer was lost.
    if (tries === 1 && !stored) throw new Error("The server has not taken the upload.");
    return;
  }
}

function inPieces({ update = new Uint8Array(), ...others }: Reply): Bytes[] {
  const count = Math.max(Math.ceil(update.length / PIECE_BYTES), 1);
  return Array.from({ length: count }, (_, place) =>
    configRecord({
      ...(place === 0 && others),
      update: update.subarray(place * PIECE_BYTES, (place + 1) * PIECE_BYTES),
      nonce: randomBytes(16), // Flower keeps one copy of equal objects
    }),
  );
}

/** Return a ConfigRecord as Flower stores it: a header, a zero byte and the body. */
function configRecord(values: Record<string, Field[1]>): Bytes {
  const items = Object.entries(values).map(([name, value]): Field => [
    1,
    encode([1, name], [2, encode(recordValue(name, value))]),
  ]);
  const body = encode(...items);
  return concat(utf8(`ConfigRecord  ${body.length}\0`), body);
}

function recordValue(name: string, value: Field[1]): Field {
  if (name === "version") return [3, BigInt(Number(value))];
  if (typeof value === "number") return [1, value];
  if (typeof value === "boolean") return [4, value];
  return typeof value === "string" ? [5, value] : [6, value];
}
