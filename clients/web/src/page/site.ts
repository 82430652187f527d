/** What the page's own host says of it. fedpriv/deploy/page_files.py writes that. */
import type { Helper } from "../device/state";

export interface Site {
  server: string; // the server's origin if the helper hosts this page, and else empty
  helper: Helper | null;
}

/** It throws rather than go on without knowing whether there is a helper. */
export async function fetchSite(): Promise<Site> {
  const response = await fetch("site.json", { cache: "no-store" });
  const site = (await response.json()) as Site & { version: number };
  if (site.version !== 1) throw new Error("The server is newer than this page.");
  return site;
}
