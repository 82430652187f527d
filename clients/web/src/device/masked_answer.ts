/**
 * A turn of a device that has a helper's key: a masked upload at a fixed time, or nothing.
 * fedpriv/federation/masked_turns.py is its twin.
 */
import { fromHex } from "../bytes";
import { sleep } from "../chance";
import { describe } from "../errors";
import type { Answering } from "./answer";
import type { Reply } from "./flower";
import { modelOf, needsHooks, type Instruction } from "./instruction";
import { maskedUpload, readMechanism, type Description } from "./masking";
import type { Call } from "./notice";
import { admit, requireAllowed } from "./policy";
import { update, type Helper, type State } from "./state";

interface Request {
  description: Description;
  step: number;
  countShare: number;
  trainingSeconds: number;
}

const MASKING_SECONDS = 1; // between the end of training's time and the upload
const MOST_TRAINING_SECONDS = 3600;
const sleepUntil = (time: number) => sleep(Math.max(time - performance.now() / 1000, 0));

/** Return the masked update or masked zeros. An unmasked or repeated request gets nothing. */
export async function maskedAnswer(
  own: Answering,
  helper: Helper,
  call: Call,
  instruction: Instruction,
  began: number,
): Promise<Reply> {
  try {
    const request = await readRequest(instruction);
    const before = await recordStep(own, request);
    const ends = began + request.trainingSeconds;
    const vector = await ownVector(own, call, instruction, request, before, ends).catch(
      (error: unknown) => {
        own.tell(`Round ${call.round}: masked zeros are sent. ${describe(error)}`);
        return undefined;
      },
    );
    await sleepUntil(ends); // so that what follows begins at the same time, whatever the text
    const { description, step } = request;
    const upload = await maskedUpload(vector, description, step, helper.public_key, before.key);
    const reply = { version: 1, ...upload };
    await update(own.store, ({ paused, text }) => {
      if (paused || !text.startsWith(before.text)) throw new Error("You withdrew meanwhile.");
      return { answered: { call: call.id, reply } };
    });
    await sleepUntil(ends + MASKING_SECONDS);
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
async function recordStep({ store }: Answering, { description, step }: Request): Promise<State> {
  const asked = {
    id: description.digest,
    step,
    min_separation: description.minSeparation,
    max_participations: description.maxParticipations,
  };
  return update(store, ({ mechanisms }) => ({ mechanisms: admit(mechanisms, asked) }));
}

/** Return the weighted, clipped update and the count of arrivals, in clip norms. */
async function ownVector(
  own: Answering,
  call: Call,
  instruction: Instruction,
  { description, countShare }: Request,
  { text }: State,
  ends: number,
): Promise<Float64Array> {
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
  await update(own.store, (state) => {
    requireAllowed(state, turn);
    return { sent: [...state.sent, { ...turn, time: Date.now(), accepted: null }] };
  });
  const training = own.train({ model: modelOf(instruction), recipe: shard, text });
  const tooLate = sleepUntil(ends).then(() => {
    throw new Error("Training took longer than the server allows.");
  });
  const trained = await Promise.race([training, tooLate]);
  const factor = (trained.weight * Math.sqrt(1 - countShare ** 2)) / turn.clipNorm;
  const vector = new Float64Array(trained.update.length + 1).fill(countShare);
  trained.update.forEach((value, place) => (vector[place] = value * factor));
  return vector;
}
