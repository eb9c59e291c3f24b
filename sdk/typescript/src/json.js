// Reads and writes JSON without changing a number. Node 20 has no way to get a number's text from `JSON.parse`, or to
// give it to `JSON.stringify`, so such a number passes through them as a marked string.

/** Only text that matches this can hold a number that a double would change. */
const MAY_HOLD_LONG_NUMBER = /[\d.]{16}|\d[eE][+-]?\d{3}/;
const QUOTE_OR_NUMBER = /\\.|"|-?\d[\d.eE+-]*/g;
const NUMBER = /^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?$/;
const INTEGER = /^-?\d+$/;
const UPLOAD_ADVICE = "upload it, and pass the artifact that `upload` returns";

export class LongNumber {
  /** @param {string} text */
  constructor(text) {
    if (!NUMBER.test(text)) throw new TypeError(`${JSON.stringify(text)} is not a number`);
    this.text = text;
  }

  toString() {
    return this.text;
  }

  toJSON() {
    return this.text;
  }
}

/**
 * An integer that a double cannot hold becomes a BigInt, and any other such number a LongNumber.
 * @param {string} text
 */
export function parse(text) {
  if (!MAY_HOLD_LONG_NUMBER.test(text)) return JSON.parse(text);
  const mark = crypto.randomUUID();
  // One pattern for a whole string would overflow the stack on millions of escapes, so this follows the quotes.
  let isInString = false;
  const marked = text.replace(QUOTE_OR_NUMBER, (token) => {
    if (token === '"') isInString = !isInString;
    return isInString || token === '"' || fits(token) ? token : `"${mark}${token}"`;
  });
  return JSON.parse(marked, (_, value) => {
    if (typeof value !== "string" || !value.startsWith(mark)) return value;
    const digits = value.slice(mark.length);
    return INTEGER.test(digits) ? BigInt(digits) : new LongNumber(digits);
  });
}

/** @param {string} token */
function fits(token) {
  const number = Number(token);
  if (INTEGER.test(token) || !Number.isFinite(number)) return Number.isSafeInteger(number);
  return significantDigits(String(number)) === significantDigits(token);
}

/** @param {string} text */
function significantDigits(text) {
  return /[1-9](?:\d*[1-9])?/.exec(text.replace(/e.*|\D/gi, ""))?.[0];
}

/**
 * Unlike `JSON.stringify`, this never puts null or `{}` in place of a value that it does not know.
 * @param {unknown} root
 * @param {string} fileAdvice What to do about a file, which has no JSON form.
 */
export function stringify(root, fileAdvice = UPLOAD_ADVICE) {
  const mark = crypto.randomUUID();
  /** @type {(this: Record<string, unknown>, key: string, value: unknown) => unknown} */
  function replace(key, value) {
    const given = this[key];
    if (typeof given === "bigint" || given instanceof LongNumber) return `${mark}${given}`;
    if (value instanceof Map) return Object.fromEntries(value);
    if (value instanceof Set) return [...value];
    const kind = Object.prototype.toString.call(value).slice("[object ".length, -1);
    const isPlain =
      ["Object", "Array", "String", "Boolean", "Null", "Undefined"].includes(kind) || Number.isFinite(value);
    if (isPlain && !ArrayBuffer.isView(given) && !(given instanceof Date && value === null)) return value;
    const isFile = given instanceof Blob || given instanceof ArrayBuffer || ArrayBuffer.isView(given);
    const hint = isFile ? `: ${fileAdvice}` : "";
    throw new TypeError(`JSON has no form for the value of ${JSON.stringify(key)}${hint}`);
  }
  return JSON.stringify(root, replace).replace(new RegExp(`"${mark}([^"]+)"`, "g"), "$1");
}
