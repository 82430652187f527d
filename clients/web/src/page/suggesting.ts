/**
 * Makes suggestions, away from the page's own thread. How long one takes depends on the typed text
 * and on the server's words, so there it would show in the time of the device's requests.
 */
import type { Model } from "../model/model";
import { suggest } from "../model/suggest";

/** A newer model, or the text before the cursor, which is answered with words. */
export type Request = Model | string;

let model: Model | undefined;

addEventListener("message", ({ data }: MessageEvent<Request>) => {
  if (typeof data !== "string") {
    model = data;
    return;
  }
  let words: string[] = [];
  try {
    if (model) words = suggest(model, data, 3);
  } finally {
    postMessage(words); // the page asks again only once it has an answer
  }
});
