/** Finding a server from an invitation link, and trusting only its own authority. */
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Agent, fetch } from "undici";
import { sha256, utf8 } from "../bytes";
import type { Fetch } from "../device/connection";

export interface Server {
  address: string;
  authority: string;
}

/** Return a link's server and token. Nothing vouches for the authority but the link's hash. */
export async function followLink(link: string): Promise<{ server: Server; token: string }> {
  const parts = new URLSearchParams(link.trim().split("#")[1]);
  const [token, address, fingerprint] = ["t", "a", "c"].map((name) => parts.get(name));
  if (!token || !address || !/^[\][a-z0-9.:-]+:\d+$/.test(address)) {
    throw new Error("That invitation link is not whole. Copy all of it, in quotes.");
  }
  const dispatcher = new Agent({ connect: { rejectUnauthorized: false } });
  const answer = await fetch(`https://${address}/v1/invitation`, { dispatcher });
  const { authority } = (await answer.json()) as Server;
  if ((await sha256(utf8(authority))) !== fingerprint) {
    throw new Error(`${address} is not the server that made this link. Ask for a new link.`);
  }
  return { server: { address, authority }, token };
}

export function fetchFrom({ address, authority }: Server): Fetch {
  const dispatcher = new Agent({ connect: { ca: authority } });
  // undici's own types for a request and a response differ from the browser's in details.
  const send = fetch as unknown as (url: string, request: object) => Promise<Response>;
  return (path, request) => send(`https://${address}${path}`, { ...request, dispatcher });
}

export function saveServer(folder: string, server: Server): void {
  const content = { format: "fedpriv-invitation", version: 1, ...server };
  writeFileSync(join(folder, "server.json"), JSON.stringify(content, null, 2));
}

export const readServer = (folder: string): Server =>
  JSON.parse(readFileSync(join(folder, "server.json"), "utf8")) as Server;
