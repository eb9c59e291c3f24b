// Turns a Standard Schema into a JSON Schema, with the converter of the library that made it.

import { HostError, summarize } from "./failures.mjs";
import { importPackage } from "./loading.mjs";

/**
 * @typedef {Record<string, unknown>} JsonSchema
 * @typedef {"input" | "output"} Side
 * @typedef {{ _zod: { def: { check?: string, pattern?: RegExp, checks?: ZodInternals[] } } }} ZodInternals
 */

/** @param {import("toolbus").Schema} schema */
export async function describeParameters(schema) {
  if (!schema["~standard"]) throw new HostError("`parameters` must be a Standard Schema, such as z.object({...})");
  const converted = await convert(schema, "input").catch((error) => {
    throw new HostError(
      `\`parameters\` cannot be described (${summarize(error)}). Use types that JSON has, such as a string for a ` +
        "date, or give its JSON Schema as `parameters_schema`",
    );
  });
  // Most libraries drop a field that they do not know, so that a misspelt parameter would go unnoticed.
  const choices = /** @type {JsonSchema[]} */ (converted.oneOf ?? converted.anyOf ?? [converted]);
  for (const choice of choices.filter((each) => each.properties)) choice.additionalProperties ??= false;
  return withoutUsualDialect(converted);
}

/**
 * A result that holds a Date or a File has no JSON Schema, but its own schema still checks it.
 * @param {import("toolbus").Schema} schema
 */
export async function describeResult(schema) {
  if (!schema["~standard"]) throw new HostError("`result` must be a Standard Schema, such as z.object({...})");
  const converted = await convert(schema, "output").catch(() => undefined);
  const holdsFiles = JSON.stringify(converted ?? {}).includes('"format":"binary"');
  return converted && !holdsFiles ? withoutUsualDialect(converted) : undefined;
}

/** @param {JsonSchema} schema */
function withoutUsualDialect(schema) {
  return String(schema.$schema).includes("2020-12") ? { ...schema, $schema: undefined } : schema;
}

/**
 * Leaves to zod the checks of a string that JSON Schema would make otherwise, or would word badly: those after a
 * `trim()` or its like, a pattern with flags, and the long pattern of a format such as an email address.
 * @param {{ zodSchema: ZodInternals, jsonSchema: JsonSchema }} context
 */
function loosenZodString({ zodSchema, jsonSchema }) {
  if (jsonSchema.type !== "string") return;
  const checks = (zodSchema._zod.def.checks ?? []).map((check) => check._zod.def);
  const isRewritten = checks.some(({ check }) => check === "overwrite");
  const hasFlags = checks.some(({ pattern }) => /[ims]/.test(pattern?.flags ?? ""));
  if (isRewritten) delete jsonSchema.maxLength;
  if (isRewritten || hasFlags || jsonSchema.format) {
    delete jsonSchema.pattern;
    delete jsonSchema.allOf;
  }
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
    const libraryOptions = standard.vendor === "zod" ? { override: loosenZodString } : undefined;
    return converters[side]({ target: "draft-2020-12", libraryOptions });
  }
  if (standard.vendor === "zod" && "_zod" in schema) {
    return (await importPackage("zod/v4/core")).toJSONSchema(schema, { io: side, override: loosenZodString });
  }
  if (standard.vendor === "zod") {
    const options = { pipeStrategy: side, $refStrategy: "root" };
    return (await importPackage("zod-to-json-schema")).zodToJsonSchema(schema, options);
  }
  if (standard.vendor === "valibot") {
    // A check that JSON Schema cannot state is still made when the tool is called.
    const options = { typeMode: side, target: "draft-2020-12", ignoreActions: ["check", "trim", "transform"] };
    return (await importPackage("@valibot/to-json-schema")).toJsonSchema(schema, options);
  }
  throw new HostError(`${standard.vendor} gives no JSON Schema`);
}
