/** Staying online, watching the notice and taking turns. fedpriv/deploy/fleet/watch.py is its twin. */
import { draw } from "../chance";
import { describe } from "../errors";
import { answer, type Answering } from "./answer";
import { Refusal, type Connection, type Welcome } from "./connection";
import { deliver, type Reply } from "./flower";
import { fetchInstruction } from "./instruction";
import { hasTag, type Call, type Notice } from "./notice";
import { update } from "./state";

export type Activity = "waiting" | "offline" | "training" | "uploading";

export interface Observer {
  activity(now: Activity): void;
  latestModel(instruction: string): void;
}

const RETRY = 2; // seconds
const LONGEST_SLEEP = 5; // polls; a round that was cut off may be followed by another before its end

export class Device {
  private welcome?: Welcome;
  private start?: string;
  private unknownSecret?: string;
  private turn?: { call: string; reply: Reply; deliveredTo?: string };
  // This device's secret place in the next round, which decides when it looks and when it begins.
  private place = { draw: draw(), after: "" };
  private readonly stopping = new AbortController();
  private readonly helloAlarm = new Alarm(this.stopping.signal);
  private readonly lookAlarm = new Alarm(this.stopping.signal);

  constructor(
    private readonly connection: Connection,
    private readonly own: Answering,
    private readonly observer: Observer,
  ) {}

  /** Take part until `stop`. It throws a Refusal if the server will not have this device. */
  async run(): Promise<void> {
    try {
      // They are separate so that whether a device is online never depends on how long it trains.
      await Promise.all([this.stayOnline(), this.keepLooking()]);
    } finally {
      this.stopping.abort();
    }
  }

  async stop(): Promise<void> {
    this.stopping.abort();
    await this.connection.post("/v1/goodbye").catch(() => undefined);
  }

  /** Look again at once, as when the device has woken or is back on a network. */
  wake(): void {
    this.helloAlarm.ring();
    this.lookAlarm.ring();
  }

  private async stayOnline(): Promise<void> {
    let retry = RETRY;
    while (!this.stopping.signal.aborted) {
      try {
        const isFirst = !this.welcome;
        this.welcome = await this.connection.hello();
        if (isFirst) this.lookAlarm.ring();
        retry = RETRY;
        await this.helloAlarm.wait(this.welcome.again * (0.8 + 0.2 * draw()));
      } catch (error) {
        if (error instanceof Refusal) throw error;
        if (!this.welcome) this.show("offline");
        await this.helloAlarm.wait((retry = Math.min(1.2 * retry, 15)));
      }
    }
  }

  private async keepLooking(): Promise<void> {
    while (!this.stopping.signal.aborted) {
      let seconds = Math.max(RETRY, (this.welcome?.poll ?? 0) / 5) * (0.5 + draw());
      try {
        if (this.welcome) {
          seconds = await this.look(this.welcome);
          this.show("waiting");
        }
      } catch (error) {
        console.debug(describe(error));
        this.show("offline");
      }
      await this.lookAlarm.wait(seconds);
    }
  }

  /** Read the notice, take a turn if one is due, and return the seconds until the next look. */
  private async look(welcome: Welcome): Promise<number> {
    const { secret, poll } = welcome;
    const { notice, start } = await this.connection.notice();
    if (this.start !== undefined && this.start !== start) this.helloAlarm.ring();
    this.start = start;
    await this.settle(notice, welcome);
    if (notice.latest) this.observer.latestModel(notice.latest);
    const { call } = notice;
    const now = this.connection.now();
    if (!call || now >= call.closes) return poll * (0.5 + draw());
    if (call.secret_name !== welcome.secret_name) {
      // One of the two is from before a restart of the server.
      if (call.secret_name !== this.unknownSecret) this.helloAlarm.ring();
      this.unknownSecret = call.secret_name;
      return poll;
    }
    const isNew = this.place.after !== call.id;
    if (await hasTag(call, secret, "wanted")) {
      const begins = call.opens + this.place.draw * call.spread;
      if (isNew && now < begins) return Math.min(begins - now, LONGEST_SLEEP * poll);
      await this.takeTurn(call, start);
    }
    if (isNew) this.place = { draw: draw(), after: call.id };
    if (call.may_close_early) return poll;
    const untilNext = call.closes + this.place.draw * call.spread - this.connection.now();
    return Math.min(Math.max(untilNext, 0.1), LONGEST_SLEEP * poll);
  }

  /** Answer a call once. After a lost connection or a reload the same reply is sent again. */
  private async takeTurn(call: Call, start: string): Promise<void> {
    if (this.turn?.call !== call.id) {
      const stored = (await this.own.store.load())?.answered;
      this.turn = stored?.call === call.id ? { ...stored } : await this.train(call);
    }
    const isOver = this.stopping.signal.aborted || this.connection.now() >= call.closes;
    if (this.turn.deliveredTo === start || isOver) return;
    this.show("uploading");
    await deliver(this.connection, call.id, this.turn.reply, this.stopping.signal);
    this.turn.deliveredTo = start;
  }

  private async train(call: Call): Promise<{ call: string; reply: Reply }> {
    this.show("training");
    const instruction = await fetchInstruction(this.connection, call.instruction);
    return { call: call.id, reply: await answer(this.own, call, instruction) };
  }

  private async settle({ receipts }: Notice, { secret, secret_name }: Welcome): Promise<void> {
    const open = ((await this.own.store.load())?.sent ?? []).filter((one) => one.accepted === null);
    for (const closed of receipts) {
      const turn = open.find(({ call }) => call === closed.id);
      if (!turn || closed.secret_name !== secret_name) continue;
      const accepted = await hasTag(closed, secret, "received");
      await update(this.own.store, ({ sent, answered }) => ({
        sent: sent.map((one) => (one.call === closed.id ? { ...one, accepted } : one)),
        answered: answered?.call === closed.id ? undefined : answered,
      }));
      const outcome = accepted ? "accepted your update" : "did not get your update in time";
      this.own.tell(`Round ${turn.round}: the server ${outcome}.`);
    }
  }

  private show(activity: Activity): void {
    if (!this.stopping.signal.aborted) this.observer.activity(activity);
  }
}

/** A wait that can be cut short. */
class Alarm {
  ring: () => void = () => undefined;

  constructor(private readonly stopped: AbortSignal) {
    stopped.addEventListener("abort", () => this.ring());
  }

  wait(seconds: number): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, this.stopped.aborted ? 0 : 1000 * seconds);
      this.ring = () => resolve(clearTimeout(timer));
    });
  }
}
