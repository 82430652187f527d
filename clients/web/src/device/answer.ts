/** What a device replies to an instruction. fedpriv/federation/client.py is its twin. */
import { readDescription, sizes } from "../model/model";
import type { Job, Trained } from "../model/training";
import type { Reply } from "./flower";
import { modelOf, type Instruction } from "./instruction";
import type { Call } from "./notice";
import { admit, refusalOf, refusalOfTerms } from "./policy";
import { update, type State, type Store, type Turn } from "./state";

export interface Answering {
  store: Store;
  train: (job: Job) => Promise<Trained>;
  tell: (text: string) => void; // to the owner, and never to the server
}

const VERSION = 1; // of the messages; the next adds hooks, which this client cannot run

export const describe = (error: unknown): string =>
  error instanceof Error ? error.message : String(error);

/** Return an update, or else filler of the same size. The reason for filler stays here. */
export async function answer(own: Answering, call: Call, instruction: Instruction): Promise<Reply> {
  if (instruction.records.greeting) return readiness(own, instruction);
  try {
    return await ownUpdate(own, call, instruction);
  } catch (error) {
    own.tell(`Round ${call.round}: no update was sent. ${describe(error)}`);
    const filler = new Float32Array(instruction.weights.length).fill(NaN);
    return replyWith(instruction, { update: filler, weight: 0, within: false });
  }
}

async function readiness({ store, tell }: Answering, { records }: Instruction): Promise<Reply> {
  const cannot = (state: string, cause: string) => {
    tell(`A run is starting, and this device cannot take part. ${cause}`);
    return { version: state === "hooks" ? 2 : VERSION, state };
  };
  if ((records.protocol?.version ?? 1) > VERSION) return cannot("hooks", "It runs no hooks.");
  try {
    const own = sizes(readDescription(records.greeting?.task).shape);
    if (own.join() !== records.greeting?.sizes.join()) throw new Error("It has another model.");
  } catch (error) {
    return cannot("model", describe(error));
  }
  const [{ terms }, state] = [records, await store.load()];
  if (terms && state) {
    const asked = { clipNorm: terms.clip_norm ?? null, noiseMultiplier: terms.noise_multiplier };
    const refusal = refusalOfTerms(state.policy, asked);
    if (refusal) return cannot("policy", `It would decline, since ${refusal}.`);
  }
  return { version: VERSION, state: "ready" };
}

function requireAllowed({ policy, sent }: State, turn: Turn): void {
  const times = sent.map(({ time }) => time);
  const refusal = refusalOf(policy, turn, times, Date.now());
  if (refusal) throw new Error(`This device declined, since ${refusal}.`);
}

async function ownUpdate(own: Answering, call: Call, instruction: Instruction): Promise<Reply> {
  const { protocol, shard, noise, ftrl } = instruction.records;
  if (!shard || (protocol?.version ?? 1) > VERSION) {
    throw new Error("This client cannot follow the server's instruction.");
  }
  const declared = [noise, ftrl].flatMap((record) => (record ? record.noise_multiplier : []));
  const turn: Turn = {
    round: String(call.round),
    call: call.id,
    clipNorm: shard.mode === "none" ? null : Number(shard.clip_norm),
    noiseMultiplier: declared.length ? Math.min(...declared) : null,
    values: instruction.weights.length,
  };
  const before = await own.store.load();
  if (before) requireAllowed(before, turn); // the duration of training tells of the text
  const text = before?.text ?? "";
  const trained = await own.train({ model: modelOf(instruction), recipe: shard, text });
  const reply = replyWith(instruction, trained);
  // The checks and the record are one step, which is durable before anything is sent.
  await update(own.store, (state) => {
    requireAllowed(state, turn);
    if (state.paused || !state.text.startsWith(text)) throw new Error("You withdrew meanwhile.");
    return {
      mechanisms: ftrl ? admit(state.mechanisms, ftrl) : state.mechanisms,
      sent: [...state.sent, { ...turn, time: Date.now(), accepted: null }],
      answered: { call: call.id, reply },
    };
  });
  return reply;
}

function replyWith({ records }: Instruction, { update, weight, within }: Trained): Reply {
  const vote = records.shard?.mode === "adaptive" && { within };
  return { version: VERSION, update: new Uint8Array(update.buffer), weight, ...vote };
}
