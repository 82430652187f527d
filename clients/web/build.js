// Builds the page into the Python package, and the Node client into dist/.
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync } from "node:fs";
import process from "node:process";
import { build } from "esbuild";

const page = "../../fedpriv/deploy/page";
mkdirSync(page, { recursive: true });

const bundle = { bundle: true, format: "esm", target: "es2022", logLevel: "warning" };
await build({
  ...bundle,
  entryPoints: ["page.ts", "worker.ts", "suggesting.ts", "page.css"].map(
    (name) => `src/page/${name}`,
  ),
  outdir: page,
  minify: true,
});
copyFileSync("src/page/index.html", `${page}/index.html`);
await build({
  ...bundle,
  entryPoints: { device: "src/node/main.ts", library: "src/library.ts" },
  outdir: "dist",
  platform: "node",
  packages: "external",
});

const flags = ["--target=wasm32-wasi", "--sysroot=" + (process.env.WASI_SYSROOT ?? "/usr")];
flags.push("-std=c++17", "-O3", "-msimd128", "-fno-exceptions", "-fvisibility=hidden");
flags.push("-mexec-model=reactor", "-Wl,--strip-all", "-Wl,-z,stack-size=1048576");
const source = "../../fedpriv/nextword/native/webassembly.cpp";
execFileSync(process.env.WASI_CXX ?? "clang++", [...flags, source, "-o", "dist/kernel.wasm"], {
  stdio: "inherit",
});
copyFileSync("dist/kernel.wasm", `${page}/kernel.wasm`); // last, since it marks the page as built
