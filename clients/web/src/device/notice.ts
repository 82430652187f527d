/** The server's notice. fedpriv/deploy/fleet/notice.py explains it. */
import { fromBase64, utf8, type Bytes } from "../bytes";

export interface Call {
  id: string;
  round: string;
  opens: number;
  closes: number;
  spread: number;
  may_close_early: boolean;
  instruction: string;
  secret_name: string;
  tags: string;
}

export interface Notice {
  call?: Call | null;
  receipts: { id: string; secret_name: string; tags: string }[];
  latest?: string | null;
}

const TAG_BYTES = 6;

/** Say whether a list has this device's tag. */
export async function hasTag(
  list: { id: string; tags: string },
  secret: Bytes,
  purpose: "wanted" | "received",
): Promise<boolean> {
  const algorithm = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", secret, algorithm, false, ["sign"]);
  const digest = await crypto.subtle.sign("HMAC", key, utf8(`${purpose} ${list.id}`));
  const [own, listed] = [new Uint8Array(digest, 0, TAG_BYTES), fromBase64(list.tags)];
  for (let first = 0; first < listed.length; first += TAG_BYTES) {
    if (own.every((byte, place) => byte === listed[first + place])) return true;
  }
  return false;
}
