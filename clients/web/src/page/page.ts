/** The page's way in: from an invitation, or back to a device that has joined. */
import { describe } from "../errors";
import { Connection, Refusal } from "../device/connection";
import { newKey } from "../device/identity";
import { newState, update, useHelper, type State, type Store } from "../device/state";
import { openBrowserStore } from "./browser_store";
import { Home } from "./home";
import { fetchSite, type Site } from "./site";
import { openTrainer } from "./trainer";
import { element, show, showMessage, showState, showTrust } from "./view";

const connect = ({ server }: Site, key: CryptoKeyPair) =>
  new Connection((path, request) => fetch(server + path, { ...request, cache: "no-store" }), key);

async function main(): Promise<void> {
  const store = await openBrowserStore((state) => state && showState(state));
  const [train, site] = await Promise.all([openTrainer(), fetchSite()]);
  const token = new URLSearchParams(location.hash.slice(1)).get("t");
  let state = await store.load();
  if (!state?.enrolled) {
    if (!token) {
      showMessage("You need an invitation", "Open the link that you were sent, to take part.");
      addEventListener("hashchange", () => location.reload());
      return;
    }
    state = await askToJoin(site, store, token);
  }
  // A helper is never dropped or exchanged, since the person has agreed to its cap.
  if (site.helper && !state.helper) state = await useHelper(store, site.helper);
  history.replaceState(null, "", location.pathname); // the link is used, and need not be kept
  void navigator.storage?.persist?.();
  new Home(store, connect(site, state.key), train).open(state);
}

/** Resolve once the person has agreed and the server has enrolled them. Nothing is sent before. */
function askToJoin(site: Site, store: Store, token: string): Promise<State> {
  const agree = element<HTMLButtonElement>("agree");
  showTrust(site);
  addEventListener("hashchange", () => location.reload());
  element("decline").addEventListener("click", () => {
    showMessage("You have not joined", "Nothing was sent or stored. You can close this page.");
  });
  show("consent");
  return new Promise((resolve) => {
    agree.addEventListener("click", () => {
      agree.disabled = true;
      join(site, store, token).then(resolve, (error: unknown) => {
        agree.disabled = false;
        if (error instanceof Refusal) showMessage("This link does not work", error.message);
        else element("join-problem").textContent = "Cannot reach the server. Please try again.";
      });
    });
  });
}

async function join(site: Site, store: Store, token: string): Promise<State> {
  // The key is stored first, so that after a lost answer the same one asks again.
  const state = (await store.load()) ?? newState(await newKey(false));
  await store.change(() => state);
  await connect(site, state.key).join(token);
  await update(store, () => ({ enrolled: true }));
  return { ...state, enrolled: true };
}

/** Run in one tab at a time, so that one device never answers twice. */
async function inOneTab(): Promise<void> {
  const notice = setTimeout(
    () => showMessage("Open in another tab", "This tab takes over when you close that one."),
    1000,
  );
  await navigator.locks.request("fedpriv", async () => {
    clearTimeout(notice);
    await main();
    await new Promise(() => undefined); // the lock is held until the tab closes
  });
}

inOneTab().catch((error: unknown) => {
  showMessage(
    "This page cannot start",
    `It needs a connection, and a recent browser that may store data. (${describe(error)})`,
  );
});
