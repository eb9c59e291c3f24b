// Calls a tool's function with a call's parameters, and encodes its result.

import { HostError, InvalidParameters, pointerOf } from "./failures.mjs";
import { abandonCalls, importFile } from "./loading.mjs";
import { encode, parseParameters } from "./values.mjs";

/**
 * @typedef {import("toolbus").ToolDefinition<unknown, unknown>} Definition
 * @typedef {Pick<Definition, "parameters" | "result" | "run">} ToolFunction
 */

const UNFINISHED_CALLS =
  "the function returned before its calls of other tools had ended. Await each one: forEach does not";

/**
 * Returns what `tool()` was given, if `value` is what it returned.
 * @param {unknown} value
 * @returns {{ definition: Definition, stack: string } | undefined}
 */
export function declarationOf(value) {
  return typeof value === "function" ? Reflect.get(value, Symbol.for("toolbus.declaration")) : undefined;
}

/**
 * A handler names either a declared tool, or a plain function of the parameters and the context.
 * @param {string} handler
 * @returns {Promise<ToolFunction>}
 */
export async function importFunction(handler) {
  const [file, name] = handler.split(":");
  const exported = (await importFile(file))[name];
  if (typeof exported !== "function") throw new HostError(`${file} exports no function \`${name}\``);
  return declarationOf(exported)?.definition ?? { run: /** @type {Definition["run"]} */ (exported) };
}

/**
 * @param {ToolFunction} tool
 * @param {string} text The parameters as JSON.
 * @param {import("toolbus").Context} context
 */
export async function callFunction(tool, text, context) {
  let parameters = parseParameters(text);
  if (tool.parameters) {
    const validation = await tool.parameters["~standard"].validate(parameters);
    if (validation.issues) throw new InvalidParameters(validation.issues);
    parameters = validation.value;
  }
  let result = await tool.run(parameters, context);
  if (abandonCalls(context) > 0) throw new HostError(UNFINISHED_CALLS);
  if (tool.result) {
    const validation = await tool.result["~standard"].validate(result);
    if (validation.issues) {
      const problems = validation.issues.map((issue) => `result${pointerOf(issue)}: ${issue.message}`);
      throw new HostError(`the result does not match its schema: ${problems.join("; ")}`);
    }
    result = validation.value;
  }
  return encode(result);
}
