// Turns a Standard Schema into a JSON Schema, with the converter of the library that made it.

import { HostError, summarize } from "./failures.mjs";
import { importPackage } from "./loading.mjs";

/**
 * @typedef {Record<string, unknown>} JsonSchema
 * @typedef {"input" | "output"} Side
 */

/**
 * @param {import("toolbus").Schema} schema
 * @param {Side} side
 */
export async function toJsonSchema(schema, side) {
  const [field, manifestField] = side === "input" ? ["parameters", "parameters_schema"] : ["result", "result_schema"];
  if (!schema["~standard"]) throw new HostError(`\`${field}\` must be a Standard Schema, such as z.object({...})`);
  const converted = await convert(schema, side).catch((error) => {
    throw new HostError(
      `\`${field}\` cannot be described (${summarize(error)}). Use types that JSON has, such as a string for a date, ` +
        `or give its JSON Schema as \`${manifestField}\``,
    );
  });
  delete converted.$schema;
  // Most libraries drop a field that they do not know, so that a misspelt one would go unnoticed.
  if (side === "input" && converted.properties) converted.additionalProperties ??= false;
  return converted;
}

/**
 * @param {import("toolbus").Schema} schema
 * @param {Side} side
 * @returns {Promise<JsonSchema>}
 */
async function convert(schema, side) {
  const standard = schema["~standard"];
  if ("jsonSchema" in standard) {
    const converters = /** @type {Record<Side, (options: object) => JsonSchema>} */ (standard.jsonSchema);
    return { ...converters[side]({ target: "draft-2020-12" }) };
  }
  if (standard.vendor === "zod" && "_zod" in schema) {
    return (await importPackage("zod/v4/core")).toJSONSchema(schema, { io: side });
  }
  if (standard.vendor === "zod") {
    const options = { pipeStrategy: side, target: "jsonSchema2019-09", $refStrategy: "root" };
    return (await importPackage("zod-to-json-schema")).zodToJsonSchema(schema, options);
  }
  if (standard.vendor === "valibot") {
    // A check that JSON Schema cannot state is still made when the tool is called.
    const options = { typeMode: side, target: "draft-2020-12", ignoreActions: ["check", "trim", "transform"] };
    return (await importPackage("@valibot/to-json-schema")).toJsonSchema(schema, options);
  }
  throw new HostError(`${standard.vendor} gives no JSON Schema`);
}
