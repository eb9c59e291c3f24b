// A worker gives its own copy of this package to every `node` tool, so the package has no dependencies and no build.

export { Client } from "./client.js";
export { ContextError, ToolError } from "./errors.js";
export { LongNumber } from "./json.js";

/** @type {typeof import("./index.js").fileParameter} */
export const fileParameter = { format: "toolbus-artifact" };

/** @type {typeof import("./index.js").tool} */
export function tool(definition) {
  if (typeof definition?.run !== "function") {
    throw new TypeError("tool() takes an object with a function `run`");
  }
  /** @type {(parameters: Parameters<typeof definition.run>[0], context?: unknown) => ReturnType<typeof definition.run>} */
  const run = (parameters, context) => definition.run(parameters, /** @type {import("./index.js").Context} */ (context));
  // The stack tells `toolbus tool add` which line to name.
  const declaration = { definition, stack: new Error().stack };
  Reflect.get(globalThis, Symbol.for("toolbus.declarations"))?.push(declaration);
  return Object.assign(run, { [Symbol.for("toolbus.declaration")]: declaration });
}
