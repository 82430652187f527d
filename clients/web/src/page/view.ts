/** What the page shows. Everything is set as text, and never as markup. */
import type { Activity } from "../device/device";
import type { Policy, Sent, State } from "../device/state";
import type { Site } from "./site";
import { BREAK, tokenize } from "../model/tokens";

export type Screen = "message" | "consent" | "home";

const LATEST_TURNS = 8;
const ACTIVITIES: Record<Activity | "paused", string> = {
  waiting: "Online. Waiting for a turn.",
  offline: "Cannot reach the server. Trying again.",
  training: "Your turn: learning on this device.",
  uploading: "Your turn: sending the answer.",
  paused: "Paused. Nothing is sent.",
};

export function element<Kind extends HTMLElement = HTMLElement>(id: string): Kind {
  return document.getElementById(id) as Kind;
}

export function show(screen: Screen): void {
  for (const section of document.querySelectorAll<HTMLElement>("main > section")) {
    section.hidden = section.id !== screen;
  }
  scrollTo(0, 0);
}

export function showMessage(title: string, text: string): void {
  element("message-title").textContent = title;
  element("message-text").textContent = text;
  show("message");
}

export function showActivity(activity: Activity | "paused"): void {
  const line = element("activity");
  if (line.dataset.activity === activity) return; // a screen reader would repeat it
  line.textContent = ACTIVITIES[activity];
  line.dataset.activity = activity;
}

/** Tell someone who is about to join whom they would have to trust. */
export function showTrust({ server, helper }: Site): void {
  const texts = {
    operator: server ? new URL(server).host : location.host,
    "page-host": location.host,
    cap: `ε = ${helper?.epsilon} at δ = ${helper?.delta}`,
  };
  for (const [id, text] of Object.entries(texts)) element(id).textContent = text;
  const shown = {
    "sends-plain": !helper,
    "trust-server": !helper,
    "sends-masked": helper,
    "trust-either": helper,
    "page-from-helper": server,
    "page-from-server": helper && !server,
  };
  for (const [id, isShown] of Object.entries(shown)) element(id).hidden = !isShown;
}

export function showState({ paused, text, policy, sent, helper }: State): void {
  element("pause").textContent = paused ? "Resume" : "Pause";
  if (element("stored-text").textContent !== text || !text) {
    const words = tokenize(text).filter((token) => token !== BREAK).length;
    element("word-count").textContent = `${counted(words, "word")} on this device`;
    element("stored-text").textContent = text;
  }
  element("stored").hidden = !text;
  element<HTMLButtonElement>("delete").disabled = !text;
  element("turn-count").textContent = sent.length
    ? `${counted(sent.length, "update")} sent${helper ? ", now always masked" : ""}. Your text itself never is.`
    : "Nothing has been sent yet.";
  element("turns").replaceChildren(...sent.slice(-LATEST_TURNS).reverse().map(turnItem));
  for (const [name, limit] of Object.entries(policy) as [keyof Policy, number][]) {
    const input = element<HTMLInputElement>(name);
    if (input !== document.activeElement) input.value = String(limit);
  }
}

export function showSuggestions(words: string[], choose: (word: string) => void): void {
  const buttons = words.map((word) => {
    const button = create("button", word);
    button.addEventListener("pointerdown", (event) => event.preventDefault()); // keep the keyboard
    button.addEventListener("click", () => choose(word));
    return button;
  });
  element("suggestions").replaceChildren(...buttons);
}

function turnItem(turn: Sent): HTMLElement {
  const outcome = { true: "accepted", false: "too late", null: "not confirmed" }[
    `${turn.accepted}`
  ];
  const when = new Date(turn.time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const limits = `clip norm ${turn.clipNorm}, declared noise ${turn.noiseMultiplier}`;
  const item = create("li", "");
  item.append(
    create("strong", `Round ${turn.round}: ${outcome}`),
    create("small", `${when}. ${counted(turn.values, "number")}, ${limits}.`),
  );
  return item;
}

function create(tag: string, text: string): HTMLElement {
  return Object.assign(document.createElement(tag), { textContent: text });
}

const counted = (count: number, noun: string) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
