/** The text box, with its suggestions from the latest model. */
import type { Connection } from "../device/connection";
import { fetchInstruction, modelOf } from "../device/instruction";
import type { Request } from "./suggesting";
import { element, showSuggestions } from "./view";

const REFRESH = 600_000; // milliseconds between downloads of a newer model
const HALF_TYPED = /[\p{L}\p{N}\p{M}_'’]*$/u;

export class Typing {
  readonly box = element<HTMLTextAreaElement>("typed");
  private readonly worker = new Worker("suggesting.js", { type: "module" });
  private isBusy = false; // with one request. What changes meanwhile makes the next one.
  private isOutdated = false;
  private fetched = { name: "", at: -Infinity };

  constructor(private readonly connection: Connection) {
    this.box.addEventListener("input", () => this.suggest());
    this.worker.onmessage = ({ data }: MessageEvent<string[]>) => {
      showSuggestions(data, (word) => this.insert(word));
      this.isBusy = false;
      if (this.isOutdated) this.suggest();
    };
  }

  /** Fetch the newest model now and then. When that happens has nothing to do with typing. */
  async offer(name: string): Promise<void> {
    const earlier = this.fetched;
    if (name === earlier.name || performance.now() < earlier.at + REFRESH) return;
    this.fetched = { name, at: performance.now() };
    const instruction = await fetchInstruction(this.connection, name).catch(() => undefined);
    if (!instruction) {
      this.fetched = earlier;
      return;
    }
    try {
      // It is sent at once, since the time that copying it takes must not follow a suggestion's.
      this.worker.postMessage(modelOf(instruction) satisfies Request);
    } catch {
      return; // it is not a model of words
    }
    this.suggest();
  }

  suggest(): void {
    this.isOutdated = this.isBusy;
    if (this.isBusy) return;
    this.isBusy = true;
    this.worker.postMessage(this.box.value.slice(0, this.box.selectionStart) satisfies Request);
  }

  private insert(word: string): void {
    const end = this.box.selectionStart;
    const typed = HALF_TYPED.exec(this.box.value.slice(Math.max(end - 100, 0), end))?.[0] ?? "";
    const spelt = word.startsWith(typed.toLowerCase()) ? typed + word.slice(typed.length) : word;
    this.box.setRangeText(`${spelt} `, end - typed.length, end, "end");
    this.box.focus();
    this.suggest();
  }
}
