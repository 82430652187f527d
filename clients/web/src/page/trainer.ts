/** The page's side of its worker. */
import type { Job, Trained } from "../model/training";
import type { Outcome, Request } from "./worker";

/** Load the kernel and the worker now, so that a turn needs nothing but its instruction. */
export async function openTrainer(): Promise<(job: Job) => Promise<Trained>> {
  const kernel = await WebAssembly.compileStreaming(fetch("kernel.wasm"));
  const worker = new Worker("worker.js", { type: "module" });
  let broken: Error | undefined;
  let settle: (outcome: Outcome) => void = () => undefined;
  worker.onmessage = ({ data }: MessageEvent<Outcome>) => settle(data);
  worker.onerror = () => {
    broken = new Error("Training cannot start. Please reload the page.");
    settle({ problem: broken.message });
  };
  let queue: Promise<unknown> = Promise.resolve();
  return (job) => {
    const result = queue.then(
      () =>
        new Promise<Trained>((resolve, reject) => {
          if (broken) throw broken;
          settle = (end) => ("trained" in end ? resolve(end.trained) : reject(Error(end.problem)));
          worker.postMessage({ kernel, job } satisfies Request);
        }),
    );
    queue = result.catch(() => undefined);
    return result;
  };
}
