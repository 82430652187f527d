/** A device's state as one record of IndexedDB, which a browser evicts whole or not at all. */
import { openDB } from "idb";
import type { State, Store } from "../device/state";

const [SHELF, KEY] = ["device", "state"];

/** Open the store. `onChange` gets each new state. */
export async function openBrowserStore(onChange: (state?: State) => void): Promise<Store> {
  const database = await openDB("fedpriv", 1, {
    upgrade: (created) => void created.createObjectStore(SHELF),
  });
  return {
    load: () => database.get(SHELF, KEY) as Promise<State | undefined>,
    async change(next) {
      const { store, done } = database.transaction(SHELF, "readwrite", { durability: "strict" });
      const state = next((await store.get(KEY)) as State | undefined);
      await Promise.all([state ? store.put(state, KEY) : store.delete(KEY), done]);
      onChange(state);
    },
  };
}
