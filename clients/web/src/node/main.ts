/** The same device as the page's, as a program for Node. */
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";
import { describe } from "../errors";
import { Connection } from "../device/connection";
import { Device } from "../device/device";
import { newKey } from "../device/identity";
import { newState, update, useHelper, type Policy, type Store } from "../device/state";
import { work, type Result, type Train } from "../device/work";
import type { Job } from "../model/training";
import { FileStore } from "./file_store";
import { describeHelper, readHelper } from "./helper_card";
import { fetchFrom, followLink, readServer, saveServer } from "./server";

const LIMITS: Record<string, keyof Policy> = {
  "largest-clip-norm": "largestClipNorm",
  "least-noise-multiplier": "leastNoiseMultiplier",
  "most-turns-a-day": "mostTurnsADay",
  "most-turns": "mostTurns",
};
const USAGE = `Usage: node device.js FOLDER --data FILE [--join LINK] [--helper helper.json]
FILE is this user's own text, in UTF-8. The first start needs an invitation link.
Once it has been given a helper's helper.json, it sends only masked updates.
These limits are stored: ${Object.keys(LIMITS)
  .map((flag) => `--${flag} N`)
  .join(" ")}`;

const tell = (text: string) => console.error(`${new Date().toISOString()}  ${text}`);

async function main(): Promise<void> {
  if (process.argv.includes("--help")) return console.log(USAGE);
  const flags = ["data", "join", "helper", ...Object.keys(LIMITS)];
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: Object.fromEntries(flags.map((flag) => [flag, { type: "string" as const }])),
  });
  const [folder] = positionals;
  if (positionals.length !== 1 || !values.data) throw new Error(USAGE);
  const store = new FileStore(folder);
  const path = values.data;
  const limits = readLimits(values);
  const helper = values.helper === undefined ? undefined : readHelper(values.helper);
  readText(path);
  if (values.join) await join(folder, store, values.join);
  const state = await store.load();
  if (!state?.enrolled) throw new Error(`${folder} is not enrolled; give --join with a link.`);
  await update(store, ({ policy }) => ({ policy: { ...policy, ...limits } }));
  if (helper && state.helper && helper.public_key !== state.helper.public_key) {
    tell(`This replaces the helper ${await describeHelper(state.helper)}. The two caps add up.`);
  }
  const { helper: used } = helper ? await useHelper(store, helper) : state;
  if (used) tell(`Updates are masked. The helper is ${await describeHelper(used)}.`);

  // The text is never copied into the folder.
  const train: Train = (job, stop) => inWorker(job, path, stop);
  const connection = new Connection(fetchFrom(readServer(folder)), state.key);
  let last = "";
  const activity = (now: string) => now !== last && tell(`The device is ${(last = now)}.`);
  const device = new Device(connection, { store, train, tell }, { activity, latestModel() {} });
  for (const signal of ["SIGINT", "SIGTERM"]) {
    process.once(signal, () => void device.stop().then(() => process.exit()));
  }
  await device.run();
}

const readText = (path: string) =>
  new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(path));

function readLimits(values: Record<string, string | undefined>): Partial<Policy> {
  const limits: Partial<Policy> = {};
  for (const [flag, name] of Object.entries(LIMITS)) {
    if (values[flag] === undefined) continue;
    const limit = Number(values[flag]);
    if (!Number.isFinite(limit) || limit < 0)
      throw new Error(`--${flag} needs a number from 0 up.`);
    limits[name] = limit;
  }
  return limits;
}

async function join(folder: string, store: Store, link: string): Promise<void> {
  if ((await store.load())?.enrolled) return;
  const { server, token } = await followLink(link);
  const state = (await store.load()) ?? newState(await newKey(true));
  await store.change(() => state);
  saveServer(folder, server);
  await new Connection(fetchFrom(server), state.key).join(token);
  await update(store, () => ({ enrolled: true }));
}

/** The worker reads the text anew for each turn, so that a large file cannot delay an upload. */
function inWorker<Kind extends Job>(
  job: Kind,
  path: string,
  stop?: AbortSignal,
): Promise<Result<Kind>> {
  return new Promise((resolve, reject) => {
    stop?.throwIfAborted();
    const worker = new Worker(new URL(import.meta.url), { workerData: { job, path } });
    worker.once("message", resolve).once("error", reject);
    stop?.addEventListener("abort", () => void worker.terminate());
  });
}

if (isMainThread) {
  await main().catch((error: unknown) => {
    console.error(`Error: ${describe(error)}`);
    process.exit(2);
  });
} else {
  const kernel = await WebAssembly.compile(readFileSync(new URL("kernel.wasm", import.meta.url)));
  const { job, path } = workerData as { job: Job; path: string };
  parentPort?.postMessage(...(await work(kernel, { ...job, text: readText(path) })));
}
