/** The owner's limits, which no message can loosen. fedpriv/deploy/device/journal.py is its twin. */
import type { FtrlStep } from "./instruction";
import type { Policy, State, Steps, Turn } from "./state";

const DAY = 86_400_000; // milliseconds

/** Return the limit that any turn on these terms would break. */
export function refusalOfTerms(policy: Policy, turn: Pick<Turn, "clipNorm" | "noiseMultiplier">) {
  // These comparisons are false of anything that is not a number too.
  if (turn.clipNorm === null || !(turn.clipNorm <= policy.largestClipNorm)) {
    return `the server's clip norm is above your limit of ${policy.largestClipNorm}`;
  }
  if (!((turn.noiseMultiplier ?? 0) >= policy.leastNoiseMultiplier)) {
    return `the server declares less noise than your limit of ${policy.leastNoiseMultiplier}`;
  }
  return undefined;
}

/** Return what a turn would break, given the times of all earlier ones. */
export function refusalOf(policy: Policy, turn: Turn, earlier: number[], now: number) {
  const refusal = refusalOfTerms(policy, turn);
  if (refusal) return refusal;
  if (earlier.length >= policy.mostTurns) {
    return `you have reached your limit of ${policy.mostTurns} turns in all`;
  }
  // Turns that lie ahead of a clock that was set back count as today's.
  if (earlier.filter((time) => time > now - DAY).length >= policy.mostTurnsADay) {
    return `you have reached your limit of ${policy.mostTurnsADay} turns a day`;
  }
  return undefined;
}

/** Throw if the owner's policy forbids a turn now. */
export function requireAllowed({ policy, sent }: State, turn: Turn): void {
  const times = sent.map(({ time }) => time);
  const refusal = refusalOf(policy, turn, times, Date.now());
  if (refusal) throw new Error(`This device declined, since ${refusal}.`);
}

/** Return the record with this step of DP-FTRL, or throw if it breaks the limits first stated. */
export function admit(mechanisms: Steps[], asked: Omit<FtrlStep, "noise_multiplier">): Steps[] {
  const own = mechanisms.find(({ id }) => id === asked.id) ?? {
    id: asked.id,
    minSeparation: asked.min_separation,
    maxParticipations: asked.max_participations,
    steps: [],
  };
  const gap = asked.step - Math.max(...own.steps); // infinite for the first
  if (!(own.steps.length < own.maxParticipations && gap >= Math.max(own.minSeparation, 1))) {
    throw new Error("Taking part now would break DP-FTRL's limits.");
  }
  return [
    ...mechanisms.filter((one) => one !== own),
    { ...own, steps: [...own.steps, asked.step] },
  ];
}
