/** The screen of someone who has joined: taking part, and the controls over it. */
import { describe } from "../errors";
import type { Connection } from "../device/connection";
import { Device } from "../device/device";
import { update, type Policy, type State, type Store } from "../device/state";
import type { Train } from "../device/work";
import { Typing } from "./typing";
import { element, show, showActivity, showMessage, showState } from "./view";

const MOST_LETTERS = 1_000_000;

export class Home {
  private readonly typing: Typing;
  private device?: Device;

  constructor(
    private readonly store: Store,
    private readonly connection: Connection,
    private readonly train: Train,
  ) {
    this.typing = new Typing(connection);
  }

  open(state: State): void {
    this.on("add", "click", () => this.addText());
    this.on("pause", "click", () => this.togglePause());
    this.on("delete", "click", () => this.deleteText());
    this.on("leave", "click", () => this.leave());
    for (const name of Object.keys(state.policy) as (keyof Policy)[]) {
      this.on(name, "change", () => this.setLimit(name));
    }
    addEventListener("online", () => this.device?.wake());
    document.addEventListener("visibilitychange", () => document.hidden || this.device?.wake());
    showState(state);
    show("home");
    if (state.paused) showActivity("paused");
    else this.start();
  }

  private start(): void {
    const observer = {
      activity: showActivity,
      latestModel: (name: string) => void this.typing.offer(name),
    };
    const own = { store: this.store, train: this.train, tell };
    this.device = new Device(this.connection, own, observer);
    this.device.run().catch(() => {
      showActivity("paused");
      tell("The server has removed this device. Leave below to delete what is stored here.");
    });
  }

  private async stop(): Promise<void> {
    const stopping = this.device?.stop();
    this.device = undefined;
    showActivity("paused");
    await stopping;
  }

  private async addText(): Promise<void> {
    const typed = this.typing.box.value.trim();
    if (!typed) return;
    await update(this.store, ({ text }) => {
      if (text.length + typed.length > MOST_LETTERS) {
        throw new Error("That is too much text. This page keeps up to a million letters.");
      }
      return { text: `${text}${typed}\n` };
    });
    this.typing.box.value = "";
    this.typing.suggest();
  }

  private async togglePause(): Promise<void> {
    const paused = this.device !== undefined;
    const stopping = paused ? this.stop() : undefined;
    await update(this.store, () => ({ paused }));
    if (!paused && !this.device) this.start();
    await stopping;
  }

  private async deleteText(): Promise<void> {
    if (!confirm("Delete all of your text from this device?")) return;
    const wasRunning = this.device !== undefined;
    void this.stop(); // or an update that was already made from it might still be sent
    await update(this.store, () => ({ text: "", answered: undefined }));
    this.typing.box.value = "";
    tell("Your text has been deleted.");
    if (wasRunning && !this.device) this.start();
  }

  private async setLimit(name: keyof Policy): Promise<void> {
    const input = element<HTMLInputElement>(name);
    if (!input.reportValidity()) return;
    await update(this.store, ({ policy }) => ({ policy: { ...policy, [name]: +input.value } }));
  }

  private async leave(): Promise<void> {
    if (!confirm("Leave for good, and delete your text and this device's key?")) return;
    void this.stop();
    const isTold = await Promise.race([
      this.connection.leave().then(
        () => true,
        () => false,
      ),
      new Promise((resolve) => setTimeout(resolve, 10_000, false)),
    ]);
    await this.store.change(() => undefined);
    const server = isTold ? "" : " The server could not be told, and will just never hear from it.";
    showMessage(
      "You have left",
      `Your text and this device's key are deleted.${server} Updates that were sent earlier ` +
        "remain a part of the model. To join again, ask for a new invitation.",
    );
  }

  private on(id: string, event: string, act: () => Promise<void>): void {
    const report = (error: unknown) => tell(describe(error));
    element(id).addEventListener(event, () => void act().catch(report));
  }
}

function tell(text: string): void {
  element("news").textContent = text;
}
