// Reads parameters and writes results. A value keeps its meaning, or the call fails.

import { createHash } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { basename, extname, join } from "node:path";

import { HostError, InvalidParameters } from "./failures.mjs";
import { LongNumber } from "./loading.mjs";

/** Only text that matches this can hold a number that a double would change. */
const LONG_NUMBER = /[\d.]{16}|\d[eE]/;
const TOO_LONG = "the number is too large or has too many digits for JavaScript: round it";
const MAX_DEPTH = 200;
const EXTENSIONS = new Map([
  ["text/plain", "txt"],
  ["text/markdown", "md"],
  ["image/svg+xml", "svg"],
]);

/**
 * @param {string} text
 * @returns {unknown}
 */
export function parseParameters(text) {
  if (!LONG_NUMBER.test(text)) return JSON.parse(text);
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const mark = (_, value, { source = "" } = {}) => (typeof value === "number" && !isExact(value, source) ? NaN : value);
  const parameters = JSON.parse(text, mark);
  const paths = [...findMarks(parameters, [])];
  if (paths.length > 0) throw new InvalidParameters(paths.map((path) => ({ path, message: TOO_LONG })));
  return parameters;
}

/**
 * An integer that is too large for a double, as a checkpoint may hold, becomes a BigInt.
 * @param {string} text
 * @returns {import("toolbus").ContextFields}
 */
export function parseContext(text) {
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const keepDigits = (_, value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
  return JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined);
}

/**
 * @param {number} number
 * @param {string} source
 */
function isExact(number, source) {
  const digitsOf = (/** @type {string} */ text) => text.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
  const digits = digitsOf(source);
  if (!Number.isFinite(number) || /^-?\d+$/.test(source)) return Number.isSafeInteger(number);
  // Many programs print a double with 17 digits, such as 0.10000000000000001.
  return digits === digitsOf(String(number)) || digits === digitsOf(number.toPrecision(Math.min(digits.length, 100)));
}

/**
 * @param {unknown} value
 * @param {string[]} path
 * @returns {Generator<string[]>}
 */
function* findMarks(value, path) {
  if (Number.isNaN(value)) yield path;
  for (const [key, inner] of value && typeof value === "object" ? Object.entries(value) : []) {
    yield* findMarks(inner, [...path, key]);
  }
}

/**
 * Writes JSON, and unlike `JSON.stringify` never puts null or `{}` in place of a value that it does not know.
 * @param {unknown} value
 * @returns {Promise<string>}
 */
export async function encode(value, depth = 0) {
  if (typeof value !== "object" || value === null) return encodeScalar(value);
  if (depth > MAX_DEPTH) throw new HostError("the result contains itself, or is nested too deeply");
  if (value instanceof Blob || value instanceof Uint8Array || value instanceof ArrayBuffer) {
    return JSON.stringify(await storeFile(value));
  }
  if (value instanceof Date && Number.isNaN(value.getTime())) throw noJsonForm("an invalid date");
  if (value instanceof LongNumber) return value.text;
  if (value instanceof Promise) return encode(await value, depth + 1);
  if ("toJSON" in value && typeof value.toJSON === "function") return encode(value.toJSON(), depth + 1);
  const parts = [];
  if (!(value instanceof Map) && (Symbol.iterator in value || Symbol.asyncIterator in value)) {
    for await (const item of /** @type {AsyncIterable<unknown>} */ (value)) parts.push(await encode(item, depth + 1));
    return `[${parts.join(",")}]`;
  }
  // An Error, a RegExp or a Response keeps what it holds out of its own properties.
  const kind = Object.prototype.toString.call(value).slice("[object ".length, -1);
  if (!["Object", "Module", "Map"].includes(kind)) throw noJsonForm(`a value of the type ${kind}`);
  if (kind === "Object" && hidesItsState(value)) {
    throw noJsonForm(`a ${value.constructor.name} that has getters or no public fields, and no toJSON()`);
  }
  for (const [key, inner] of value instanceof Map ? value : Object.entries(value)) {
    if (typeof key === "object") throw noJsonForm("a Map whose keys are objects");
    if (inner !== undefined) parts.push(`${JSON.stringify(String(key))}:${await encode(inner, depth + 1)}`);
  }
  return `{${parts.join(",")}}`;
}

/**
 * Whether this is an instance of a class whose own fields may not be all that it shows.
 * @param {object} value
 */
function hidesItsState(value) {
  const classes = [];
  for (let each = Object.getPrototypeOf(value); each && Object.getPrototypeOf(each); each = Object.getPrototypeOf(each)) {
    classes.push(each);
  }
  const members = classes.flatMap((each) => Object.values(Object.getOwnPropertyDescriptors(each)));
  return classes.length > 0 && (Object.keys(value).length === 0 || members.some((member) => member.get));
}

/** @param {unknown} value */
function encodeScalar(value) {
  if (typeof value === "function" || typeof value === "symbol") throw noJsonForm(`a ${typeof value}`);
  if (typeof value === "number" && !Number.isFinite(value)) throw noJsonForm(String(value));
  return typeof value === "bigint" ? String(value) : JSON.stringify(value ?? null);
}

/** @param {string} what */
function noJsonForm(what) {
  return new HostError(`the result holds ${what}, which has no JSON form`);
}

/**
 * Puts a file in $TOOLBUS_OUT, from where the worker stores it, and returns the reference that it will have.
 * @param {Blob | Uint8Array | ArrayBuffer} file
 */
async function storeFile(file) {
  const content = new Uint8Array(file instanceof Blob ? await file.arrayBuffer() : file);
  const type = file instanceof Blob ? file.type.split(";")[0] : "";
  const subtype = EXTENSIONS.get(type) ?? /^\w+\/(\w+)$/.exec(type)?.[1] ?? "bin";
  const wanted = (file instanceof File && basename(file.name)) || `result.${subtype}`;
  const folder = String(process.env.TOOLBUS_OUT);
  let name = wanted;
  for (let number = 2; existsSync(join(folder, name)) && !readFileSync(join(folder, name)).equals(content); number++) {
    name = `${basename(wanted, extname(wanted))}-${number}${extname(wanted)}`;
  }
  writeFileSync(join(folder, name), content);
  return { $artifact: createHash("sha256").update(content).digest("hex"), name };
}
