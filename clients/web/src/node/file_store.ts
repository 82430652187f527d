/** A device's state as one file, which only its owner can read. */
import { existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fromBase64, toBase64 } from "../bytes";
import { ALGORITHM } from "../device/identity";
import type { State, Store } from "../device/state";

export class FileStore implements Store {
  private readonly path: string;
  private queue: Promise<unknown> = Promise.resolve();

  constructor(private readonly folder: string) {
    this.path = join(folder, "state.json");
  }

  async load(): Promise<State | undefined> {
    if (!existsSync(this.path)) return undefined;
    const revive = (name: string, value: unknown) =>
      name === "update" ? fromBase64(value as string) : value;
    const stored = JSON.parse(readFileSync(this.path, "utf8"), revive) as Omit<State, "key"> & {
      key: JsonWebKey;
    };
    if (![1, 2].includes(stored.version))
      throw new Error(`${this.path} is of a later version; upgrade.`);
    const read = (key: JsonWebKey, use: KeyUsage) =>
      crypto.subtle.importKey("jwk", { ...key, key_ops: [use] }, ALGORITHM, true, [use]);
    const privateKey = await read(stored.key, "sign");
    const publicKey = await read({ ...stored.key, d: undefined }, "verify");
    return { ...stored, key: { privateKey, publicKey } };
  }

  change(next: (state: State | undefined) => State | undefined): Promise<void> {
    const done = this.queue.then(async () => {
      const state = next(await this.load());
      if (state) await this.write(state);
    });
    this.queue = done.catch(() => undefined);
    return done;
  }

  private async write(state: State): Promise<void> {
    const key = await crypto.subtle.exportKey("jwk", state.key.privateKey);
    const spell = (_: string, value: unknown) =>
      value instanceof Uint8Array ? toBase64(new Uint8Array(value)) : value;
    mkdirSync(this.folder, { recursive: true, mode: 0o700 });
    const partial = `${this.path}.partial`;
    writeFileSync(partial, JSON.stringify({ ...state, key }, spell), { mode: 0o600, flush: true });
    renameSync(partial, this.path);
  }
}
