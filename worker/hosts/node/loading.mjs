// Imports the files that hold a tool's functions.

import { createRequire } from "node:module";
import { resolve } from "node:path";
import { pathToFileURL } from "node:url";

import { HostError } from "./failures.mjs";

const TYPESCRIPT = /\.([cm]?ts|tsx)$/;

/**
 * Imports a package as the tool's own files would.
 * @param {string} name
 */
export function importPackage(name) {
  return import(pathToFileURL(createRequire(resolve("package.json")).resolve(name)).href);
}

/** @type {typeof import("toolbus/context")} */
export const { abandonCalls, createContext, LongNumber, parse: parseAnswer } = await importPackage("toolbus/context");

/**
 * Returns what a file exports.
 * @param {string} file
 * @returns {Promise<Record<string, unknown>>}
 */
export async function importFile(file) {
  if (TYPESCRIPT.test(file)) {
    // Its cache would be in the scratch folder, which no later process sees.
    process.env.TSX_DISABLE_CACHE = "1";
    await importPackage("tsx").catch((error) => {
      throw error.code === "MODULE_NOT_FOUND" ? new HostError(`${file} needs the package tsx, which is not there`) : error;
    });
  }
  const module = await import(pathToFileURL(file).href);
  // Node finds only some of the names that a CommonJS file exports.
  const commonJs = module["module.exports"];
  return commonJs && typeof commonJs === "object" ? commonJs : module;
}
