/** The page's side of its worker. */
import type { Result, Train } from "../device/work";
import type { Job } from "../model/training";
import type { Outcome, Request } from "./worker";

/** Load the kernel and the worker now, so that a turn needs nothing but its instruction. */
export async function openTrainer(): Promise<Train> {
  const kernel = await WebAssembly.compileStreaming(fetch("kernel.wasm"));
  let isBroken = false;
  let settle: (outcome: Outcome) => void = () => undefined;
  const newWorker = () => {
    const made = new Worker("worker.js", { type: "module" });
    made.onmessage = ({ data }: MessageEvent<Outcome>) => settle(data);
    made.onerror = () => {
      isBroken = true;
      settle({ problem: "Training cannot start. Please reload the page." });
    };
    isBroken = false;
    return made;
  };
  let worker = newWorker();
  // The page's host sees each new worker being fetched, so one that has finished is replaced too.
  const replaceWorker = () => {
    worker.terminate();
    settle({ problem: "Training was cut off." });
    worker = newWorker();
  };
  let queue: Promise<unknown> = Promise.resolve();
  return <Kind extends Job>(job: Kind, stop?: AbortSignal) => {
    const run = (resolve: (result: Result<Kind>) => void, reject: (error: Error) => void) => {
      if (isBroken || stop?.aborted) replaceWorker();
      stop?.throwIfAborted();
      stop?.addEventListener("abort", replaceWorker);
      settle = (end) =>
        "result" in end ? resolve(end.result as Result<Kind>) : reject(Error(end.problem));
      worker.postMessage({ kernel, job } satisfies Request);
    };
    const result = queue.then(() => new Promise(run));
    queue = result.catch(() => undefined);
    return result;
  };
}
