/** What a device replies to an instruction. fedpriv/federation/client.py is its twin. */
import { describe } from "../errors";
import { readDescription, sizes } from "../model/model";
import type { Trained } from "../model/training";
import type { Reply } from "./flower";
import { modelOf, needsHooks, type Instruction } from "./instruction";
import { maskedAnswer } from "./masked_answer";
import type { Call } from "./notice";
import { admit, refusalOfTerms, requireAllowed } from "./policy";
import { update, type Store, type Turn } from "./state";
import type { Train } from "./work";

export interface Answering {
  store: Store;
  train: Train;
  tell: (text: string) => void; // to the owner, and never to the server
}

const VERSION = 3; // of the messages. Version 2 adds hooks, which this client cannot run.

/** Return an update, or else filler of the same size. The reason for filler stays here. */
export async function answer(own: Answering, call: Call, instruction: Instruction): Promise<Reply> {
  if (instruction.records.greeting) return readiness(own, instruction);
  const began = performance.now() / 1000;
  const { key, helper } = (await own.store.load()) ?? {};
  if (key && helper) return maskedAnswer(own, { key, helper }, call, instruction, began);
  try {
    return await ownUpdate(own, call, instruction);
  } catch (error) {
    own.tell(`Round ${call.round}: no update was sent. ${describe(error)}`);
    const filler = new Float32Array(instruction.weights.length).fill(NaN);
    return replyWith(instruction, { update: filler, weight: 0, within: false });
  }
}

async function readiness({ store, tell }: Answering, instruction: Instruction): Promise<Reply> {
  const { records } = instruction;
  const cannot = (state: string, cause: string) => {
    tell(`A run is starting, and this device cannot take part. ${cause}`);
    return { version: VERSION, state };
  };
  if ((records.protocol?.version ?? 1) > VERSION) return cannot("version", "The server is newer.");
  if (needsHooks(instruction)) return cannot("hooks", "It runs no hooks.");
  try {
    const own = sizes(readDescription(records.greeting?.task).shape);
    if (own.join() !== records.greeting?.sizes.join()) throw new Error("It has another model.");
  } catch (error) {
    return cannot("model", describe(error));
  }
  const [{ terms }, state] = [records, await store.load()];
  if (records.helper?.public_key !== state?.helper?.public_key) {
    return cannot("helper", "It does not have the same helper as the server.");
  }
  if (terms && state) {
    const asked = { clipNorm: terms.clip_norm ?? null, noiseMultiplier: terms.noise_multiplier };
    const refusal = refusalOfTerms(state.policy, asked);
    if (refusal) return cannot("policy", `It would decline, since ${refusal}.`);
  }
  return { version: VERSION, state: "ready" };
}

async function ownUpdate(own: Answering, call: Call, instruction: Instruction): Promise<Reply> {
  const { protocol, shard, noise, ftrl } = instruction.records;
  if (!shard || (protocol?.version ?? 1) > 1) {
    // The later versions ask for hooks, or for masks, which need a helper's key.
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
    if (state.helper) throw new Error("This device has gained a helper meanwhile.");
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
  return { version: 1, update: new Uint8Array(update.buffer), weight, ...vote };
}
