/** All that a device keeps. It is stored as one whole, so the key never outlives the record. */
import type { Reply } from "./flower";

export interface Policy {
  largestClipNorm: number;
  leastNoiseMultiplier: number;
  mostTurnsADay: number;
  mostTurns: number;
}

export interface Turn {
  round: string;
  call: string;
  clipNorm: number | null; // null without clipping
  noiseMultiplier: number | null; // as the server declares it
  values: number;
}

export interface Sent extends Turn {
  time: number; // milliseconds, by this device's own clock, which the server cannot set
  accepted: boolean | null; // null until the server has said
}

/** The steps of one DP-FTRL mechanism that this device took part in, with its first limits. */
export interface Steps {
  id: string;
  minSeparation: number;
  maxParticipations: number;
  steps: number[];
}

/** The second server, as its helper.json describes it. */
export interface Helper {
  address: string;
  public_key: string;
  epsilon: number; // its cap on all runs together
  delta: number;
}

export interface State {
  version: 1 | 2; // 2 once it has a helper, which a client that cannot mask then refuses
  helper?: Helper; // with which this device never again sends an update without a mask
  key: CryptoKeyPair;
  enrolled: boolean;
  paused: boolean;
  text: string;
  policy: Policy;
  sent: Sent[];
  mechanisms: Steps[];
  answered?: { call: string; reply: Reply }; // so that after a reload the same reply is sent
}

export interface Store {
  load(): Promise<State | undefined>;
  /** Replace the state with a function of it, atomically and durably. If that throws, keep it. */
  change(next: (state: State | undefined) => State | undefined): Promise<void>;
}

export const DEFAULT_POLICY: Policy = {
  largestClipNorm: 15,
  leastNoiseMultiplier: 0.3,
  mostTurnsADay: 200,
  mostTurns: 2000,
};

export function newState(key: CryptoKeyPair): State {
  const empty = { text: "", sent: [], mechanisms: [] };
  return { version: 1, key, enrolled: false, paused: false, policy: DEFAULT_POLICY, ...empty };
}

/** Change some parts of an existing state, and return the result. */
export async function update(
  store: Store,
  changes: (state: State) => Partial<State>,
): Promise<State> {
  let changed!: State;
  await store.change((state) => {
    if (!state) throw new Error("This device has left.");
    return (changed = { ...state, ...changes(state) });
  });
  return changed;
}

/** Seal seeds to this helper from now on. A reply that was made before is not sent again. */
export function useHelper(store: Store, helper: Helper): Promise<State> {
  return update(store, (state) =>
    state.helper?.public_key === helper.public_key
      ? {}
      : { version: 2, helper, answered: undefined },
  );
}
