/** All of a turn that depends on the owner's text. It runs in a worker, which can be cut off. */
import type { Bytes } from "../bytes";
import { trainUpdate, type Job, type Trained } from "../model/training";
import { addToMask } from "./masking";

export interface MaskedJob extends Job {
  mask: Bytes;
  scale: number;
  countShare: number;
}

export type Result<Kind> = Kind extends MaskedJob ? Bytes : Trained;

/** Run a job in a worker. `stop` ends the worker, whether it has finished or not. */
export type Train = <Kind extends Job>(job: Kind, stop?: AbortSignal) => Promise<Result<Kind>>;

/** Return the result, and its buffer, which the worker hands over without a copy. */
export async function work(
  kernel: WebAssembly.Module,
  job: Job | MaskedJob,
): Promise<[Trained | Bytes, ArrayBuffer[]]> {
  const trained = await trainUpdate(kernel, job);
  if (!("mask" in job)) return [trained, []];
  return [masked(trained, job), [job.mask.buffer]];
}

/** Add the weighted, clipped update and the count of arrivals to the job's mask. */
export function masked({ update, weight }: Trained, job: MaskedJob): Bytes {
  const factor = (weight * Math.sqrt(1 - job.countShare ** 2)) / job.recipe.clip_norm;
  const vector = new Float64Array(update.length + 1).fill(job.countShare);
  update.forEach((value, place) => (vector[place] = value * factor));
  return addToMask(job.mask, vector, job.scale);
}
