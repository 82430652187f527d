/** Trains one turn, away from the page's own thread. */
import { describe } from "../errors";
import { trainUpdate, type Job, type Trained } from "../model/training";

export interface Request {
  kernel: WebAssembly.Module;
  job: Job;
}

export type Outcome = { trained: Trained } | { problem: string };

addEventListener("message", ({ data }: MessageEvent<Request>) => {
  const reply = (outcome: Outcome) => postMessage(outcome);
  trainUpdate(data.kernel, data.job).then(
    (trained) => reply({ trained }),
    (error: unknown) => reply({ problem: describe(error) }),
  );
});
