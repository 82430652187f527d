import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

const source = {
  files: ["src/**/*.ts"],
  extends: [typescript.configs.recommendedTypeChecked],
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    // People's text must stay text.
    "no-restricted-properties": [
      "error",
      ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property })),
    ],
  },
};

// Work whose duration depends on a person's text stays off the thread that talks to the server.
const mainThread = {
  files: ["src/page/*.ts"],
  ignores: ["src/page/worker.ts", "src/page/suggesting.ts"],
  rules: {
    "@typescript-eslint/no-restricted-imports": [
      "error",
      ...["../model/suggest", "../model/training", "../device/work"].map((name) => ({
        name,
        allowTypeImports: true,
      })),
    ],
  },
};

export default defineConfig({ ignores: ["dist"] }, js.configs.recommended, source, mainThread);
