/**
 * A turn of a device that has a helper's key: a masked upload at a fixed time, or nothing.
 * fedpriv/federation/masked_turns.py is its twin.
 */
import { fromHex, type Bytes } from "../bytes";
import { sleep } from "../chance";
import { describe } from "../errors";
import type { Model } from "../model/model";
import type { Answering } from "./answer";
import type { Reply } from "./flower";
import { modelOf, needsHooks, type Instruction } from "./instruction";
import { maskedZeros, readMechanism, type Description } from "./masking";
import type { Call } from "./notice";
import { admit, requireAllowed } from "./policy";
import { update, type Helper } from "./state";

interface Request {
  description: Description;
  step: number;
  countShare: number;
  trainingSeconds: number;
}

const SETTLING_SECONDS = 1; // between the end of training's time and the upload
const MOST_TRAINING_SECONDS = 3600;
const now = () => performance.now() / 1000;
const sleepUntil = (time: number) => sleep(Math.max(time - now(), 0));

/**
 * Return the masked update or masked zeros. An unmasked or repeated request gets nothing.
 * `began` is from before the state was read, which takes longer with more text.
 */
export async function maskedAnswer(
  own: Answering,
  { key, helper }: { key: CryptoKeyPair; helper: Helper },
  call: Call,
  instruction: Instruction,
  began: number,
): Promise<Reply> {
  try {
    // All that the server can make slow is left out of training's time, or is cut off at its end.
    const preparing = now();
    const request = await readRequest(instruction);
    const zeros = () => maskedZeros(request.description, request.step, helper.public_key, key);
    const [fallback, blank] = [await zeros(), await zeros()];
    const model = Promise.resolve(instruction).then(modelOf);
    await model.catch(() => undefined); // an unusable model fails with training, and gets zeros
    const ends = began + (now() - preparing) + request.trainingSeconds;
    await recordStep(own, request);

    const stop = new AbortController();
    let [sent, problem] = [fallback, "Training took longer than the server allows."];
    maskedUpdate(own, call, instruction, model, request, blank.update, stop.signal).then(
      (update) => (sent = { update, seed: blank.seed }),
      (error: unknown) => (problem = describe(error)),
    );
    await sleepUntil(ends);
    const reply = { version: 1, ...sent };
    if (sent === fallback) own.tell(`Round ${call.round}: masked zeros are sent. ${problem}`);
    stop.abort();
    await sleepUntil(ends + SETTLING_SECONDS);
    return reply;
  } catch (error) {
    own.tell(`Round ${call.round}: nothing was sent. ${describe(error)}`);
    return { version: 1 };
  }
}

async function readRequest({ records: { masks } }: Instruction): Promise<Request> {
  if (!masks) throw new Error("The server asks for an update without a mask.");
  const description = await readMechanism(fromHex(masks.description));
  const { step, training_seconds: trainingSeconds } = masks;
  const isStep = Number.isInteger(step) && step >= 0 && step < description.steps;
  const isTime = typeof trainingSeconds === "number" && trainingSeconds > 0;
  if (!isStep || !isTime || trainingSeconds > MOST_TRAINING_SECONDS) {
    throw new Error("This client cannot follow the server's instruction.");
  }
  return { description, step, countShare: Number(masks.count_share), trainingSeconds };
}

/** Durably note the step, or throw if this device has been asked for it before. */
async function recordStep({ store }: Answering, { description, step }: Request): Promise<void> {
  const asked = {
    id: description.digest,
    step,
    min_separation: description.minSeparation,
    max_participations: description.maxParticipations,
  };
  await update(store, ({ mechanisms }) => ({ mechanisms: admit(mechanisms, asked) }));
}

/** Check the owner's policy, and have the worker add the update to a mask. */
async function maskedUpdate(
  own: Answering,
  call: Call,
  instruction: Instruction,
  model: Promise<Model>,
  { description, countShare }: Request,
  mask: Bytes,
  stop: AbortSignal,
): Promise<Bytes> {
  const { shard } = instruction.records;
  if (!shard || needsHooks(instruction)) throw new Error("This client cannot follow the recipe.");
  const turn = {
    round: String(call.round),
    call: call.id,
    clipNorm: Number(shard.clip_norm),
    noiseMultiplier: description.noiseMultiplier, // which the helper does add
    values: description.length,
  };
  // A turn counts before training, so whatever the text is.
  const { text } = await update(own.store, (state) => {
    requireAllowed(state, turn);
    return { sent: [...state.sent, { ...turn, time: Date.now(), accepted: null }] };
  });
  const job = { model: await model, recipe: shard, text };
  return own.train({ ...job, mask, scale: description.scale, countShare }, stop);
}
