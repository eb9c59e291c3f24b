import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  js.configs.recommended,
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["**/*.ts"] })),
  { files: ["coordinator/console/**"], languageOptions: { globals: globals.browser } },
  { files: ["sdk/**", "worker/hosts/**"], languageOptions: { globals: globals.nodeBuiltin } },
];
