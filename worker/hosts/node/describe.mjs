// Imports a tool's code for `toolbus tool add`, and writes what it finds. `src/tool_source/import.rs` has the form
// of the report.

import { basename, extname } from "node:path";

import { finish } from "./descriptors.mjs";
import { HostError, summarize } from "./failures.mjs";
import { declarationOf, importFunction } from "./function.mjs";
import { importFile } from "./loading.mjs";
import { describeParameters, describeResult } from "./schemas.mjs";
import { encode } from "./values.mjs";

const NO_PARAMETERS = { type: "object", properties: {}, additionalProperties: false };
const NOT_EXPORTED = "this tool cannot be reached: export it by itself, as in `export const name = tool({...})`";
const MISSING_MODULE_REMEDY =
  "If it is a library, list it under `dependencies` in package.json. If it is your own file, check that it is in " +
  "the project's folder, and that git does not ignore it";

/**
 * @typedef {{ file: string, line: number | null }} Place
 * @typedef {Place & { handler: string, fields: object }} DescribedTool
 */

/**
 * Imports `handler` if it is given, and otherwise describes the tools that a project's `files` export.
 * @param {{ files: string[], handler: string | null }} settings
 */
export async function main({ files, handler }) {
  process.setSourceMapsEnabled(true);
  /** @type {Map<object, DescribedTool>} */
  const tools = new Map();
  /** @type {(Place & { message: string })[]} */
  const problems = [];
  const exportedTools = new Set();
  /** @type {{ stack: string }[]} `tool()` adds to this list wherever there is one. */
  const declarations = [];
  Reflect.set(globalThis, Symbol.for("toolbus.declarations"), declarations);
  for (const file of files) {
    try {
      const exported = handler ? [await importFunction(handler)] : await importFile(file);
      for (const [name, value] of Object.entries(exported)) {
        const declaration = declarationOf(value);
        if (!declaration) continue;
        exportedTools.add(declaration);
        const place = locate(declaration.stack, file);
        // Another file may export it again.
        if (tools.has(declaration) && place.file !== file) continue;
        const defaultName = name === "default" ? basename(file, extname(file)) : name;
        await describe(declaration.definition, defaultName).then(
          (fields) => tools.set(declaration, { ...place, handler: `${file}:${name}`, fields }),
          (error) => problems.push({ ...place, message: summarize(error) }),
        );
      }
    } catch (error) {
      problems.push(explainImportError(error, file));
    }
  }
  for (const declaration of handler || problems.length > 0 ? [] : declarations) {
    const place = locate(declaration.stack, "");
    if (!exportedTools.has(declaration) && files.includes(place.file)) problems.push({ ...place, message: NOT_EXPORTED });
  }
  await finish(0, await encode({ tools: tools.values(), problems }));
}

/**
 * @param {import("./function.mjs").Definition} definition
 * @param {string} defaultName
 */
async function describe({ parameters, result, ...fields }, defaultName) {
  if (fields.inputSchema) throw new HostError("`inputSchema` is called `parameters` here");
  return {
    ...(fields.tool_id === undefined && { name: defaultName }),
    ...fields,
    parameters_schema: fields.parameters_schema ?? (parameters ? await describeParameters(parameters) : NO_PARAMETERS),
    result_schema: fields.result_schema ?? (result && (await describeResult(result))),
    run: undefined,
  };
}

/**
 * @param {unknown} error
 * @param {string} file
 */
function explainImportError(error, file) {
  const { stack = "", code = "" } = error instanceof Error ? /** @type {NodeJS.ErrnoException} */ (error) : {};
  const summary = summarize(error).split("\nRequire stack:")[0];
  const remedy = String(code).endsWith("MODULE_NOT_FOUND") ? `. ${MISSING_MODULE_REMEDY}` : "";
  return { ...locate(stack, file), message: summary + remedy };
}

/**
 * Finds the first line of the tool's own files in a stack.
 * @param {string} stack
 * @param {string} fallback
 * @returns {Place}
 */
function locate(stack, fallback) {
  const root = `${process.cwd()}/`;
  for (const [, path, line] of stack.matchAll(/(?:file:\/\/|[ (]|^)(\/[^\n:()?]+)(?:\?[^:\n]*)?:(\d+)/gm)) {
    if (path.startsWith(root) && !path.includes("/node_modules/")) return { file: path.slice(root.length), line: Number(line) };
  }
  return { file: fallback, line: null };
}
