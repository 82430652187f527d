/** Trains one turn, away from the page's own thread. */
import { work } from "../device/work";
import { describe } from "../errors";
import type { Job } from "../model/training";

export interface Request {
  kernel: WebAssembly.Module;
  job: Job;
}

export type Outcome = { result: unknown } | { problem: string };

addEventListener("message", ({ data }: MessageEvent<Request>) => {
  const reply = (outcome: Outcome, transfer?: ArrayBuffer[]) => postMessage(outcome, { transfer });
  work(data.kernel, data.job).then(
    ([result, buffers]) => reply({ result }, buffers),
    (error: unknown) => reply({ problem: describe(error) }),
  );
});
