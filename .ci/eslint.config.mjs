import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  js.configs.recommended,
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["**/*.{ts,mts}"] })),
  { files: ["coordinator/console/**"], languageOptions: { globals: globals.browser } },
  {
    files: [
      "examples/agents/**",
      "sdk/**",
      "tests/partners/{adapter,agent,polling,sdk,stock}_*.mjs",
      "worker/hosts/**",
    ],
    languageOptions: { globals: globals.nodeBuiltin },
  },
];
