/** A helper's helper.json. fedpriv/deploy/helper/card.py writes it. */
import { readFileSync } from "node:fs";
import { concat, fromHex, sha256 } from "../bytes";
import type { Helper } from "../device/state";

type Card = Partial<Helper & { format: string; version: number }>;

export function readHelper(path: string): Helper {
  let card: Card | undefined;
  const text = new TextDecoder().decode(readFileSync(path));
  try {
    card = JSON.parse(text) as Card;
  } catch {
    // The message below says more than the parser's.
  }
  const { format, version, address, public_key = "", epsilon, delta } = card ?? {};
  const isCard = format === "fedpriv-helper" && version === 1;
  if (!(isCard && address && epsilon && delta && /^04[0-9a-f]{128}$/.test(public_key))) {
    throw new Error(
      `${path} is not a helper.json in UTF-8, as 'fedpriv deploy helper init' writes.`,
    );
  }
  return { address, public_key, epsilon, delta };
}

/** Name a helper with the fingerprint of its key and its cap, for its operator to confirm. */
export async function describeHelper({ address, public_key, epsilon, delta }: Helper) {
  const cap = new Uint8Array(Float64Array.of(epsilon, delta).buffer);
  const fingerprint = (await sha256(concat(fromHex(public_key), cap))).slice(0, 32);
  return `${address}, fingerprint ${fingerprint}, capped at ε = ${epsilon} at δ = ${delta}`;
}
