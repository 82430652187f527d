/** A device's requests to its server, signed with its key and timed by the server's clock. */
import { fromHex, sha256, utf8, type Bytes } from "../bytes";
import { signedHeaders } from "./identity";
import type { Notice } from "./notice";

export type Fetch = (path: string, request: RequestInit) => Promise<Response>;

/** The server will not have this device, and trying again cannot help. */
export class Refusal extends Error {}

export interface Welcome {
  secret: Bytes; // for reading the notice
  secret_name: string;
  again: number; // seconds until the next hello
  poll: number;
}

const PATIENCE = 170_000; // milliseconds for one request, such as a piece on a slow network

export class Connection {
  private clockOffset = (Date.now() - performance.now()) / 1000;

  constructor(
    private readonly fetch: Fetch,
    readonly key: CryptoKeyPair,
  ) {}

  /** Return the server's time in seconds, which no change of this device's clock disturbs. */
  now(): number {
    return performance.now() / 1000 + this.clockOffset;
  }

  /** Return the notice, and a word that changes whenever the server starts again. */
  async notice(): Promise<{ notice: Notice; start: string }> {
    const response = await this.send("/v1/notice", undefined, {});
    const start = response.headers.get("fedpriv-start") ?? "";
    if (response.status === 404) return { notice: { receipts: [] }, start }; // no run yet
    const notice = (await succeeded(response).json()) as Notice & { version: number };
    if (notice.version !== 1) throw new Error("The server is newer than this client.");
    return { notice, start };
  }

  async hello(): Promise<Welcome> {
    const response = await this.signed("/v1/hello", new Uint8Array());
    if (response.status === 403) throw new Refusal("This device is no longer enrolled.");
    const facts = (await succeeded(response).json()) as Omit<Welcome, "secret"> & {
      secret: string;
    };
    const [again, poll] = [Math.max(facts.again, 1), Math.max(facts.poll, 0.1)];
    return { secret: fromHex(facts.secret), secret_name: facts.secret_name, again, poll };
  }

  async join(token: string): Promise<void> {
    const response = await this.signed("/v1/join", utf8(JSON.stringify({ token })));
    if (response.status === 403) {
      throw new Refusal(((await response.json()) as { refusal: string }).refusal);
    }
    succeeded(response);
  }

  /** Take this device off the roster. That it is off already is no failure. */
  async leave(): Promise<void> {
    const response = await this.signed("/v1/leave", new Uint8Array());
    if (response.status !== 403) succeeded(response);
  }

  /** Return an instruction or a model, which is named by its hash. */
  async download(name: string): Promise<Bytes> {
    const response = await this.signed(`/v1/files/${encodeURIComponent(name)}`);
    const content = new Uint8Array(await succeeded(response).arrayBuffer());
    if ((await sha256(content)) !== name) throw new Error("A file from the server is damaged.");
    return content;
  }

  async post(path: string, body: Bytes = new Uint8Array(), stop?: AbortSignal): Promise<Bytes> {
    return new Uint8Array(await succeeded(await this.signed(path, body, stop)).arrayBuffer());
  }

  private async signed(path: string, body?: Bytes, stop?: AbortSignal): Promise<Response> {
    const attempt = async () =>
      this.send(path, body, await signedHeaders(this.key, this.now()), stop);
    const response = await attempt();
    // A refused signature may be from a clock that stood still in sleep, and is now set.
    return response.status === 401 ? attempt() : response;
  }

  private async send(
    path: string,
    body: Bytes | undefined,
    headers: object,
    stop?: AbortSignal,
  ): Promise<Response> {
    stop?.throwIfAborted();
    const response = await this.fetch(path, {
      method: body ? "POST" : "GET",
      body,
      headers: { ...headers, ...(body && { "content-type": "application/protobuf" }) },
      signal: AbortSignal.any([AbortSignal.timeout(PATIENCE), ...(stop ? [stop] : [])]),
    });
    const stated = Date.parse(response.headers.get("date") ?? "") / 1000 + 0.5;
    if (Math.abs(stated - this.now()) > 1) this.clockOffset = stated - performance.now() / 1000;
    return response;
  }
}

function succeeded(response: Response): Response {
  if (!response.ok) throw new Error(`The server answered with the status ${response.status}.`);
  return response;
}
