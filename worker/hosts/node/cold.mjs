// Runs one call in this process. The input has the handler on one line and then the parameters.

import { readFileSync, readSync } from "node:fs";

import { CHANNEL, finish, INPUT, writeAll } from "./descriptors.mjs";
import { HostError, reportFailure } from "./failures.mjs";
import { callFunction, importFunction } from "./function.mjs";
import { createContext, parseAnswer } from "./loading.mjs";
import { encode, parseContext } from "./values.mjs";

export async function main() {
  const input = readFileSync(INPUT, "utf8");
  const handler = input.slice(0, input.indexOf("\n"));
  const fail = (/** @type {unknown} */ error) => finish(...reportFailure(error));
  process.on("uncaughtException", fail);
  process.on("beforeExit", () => fail(new HostError("the tool waits for a promise that nothing will resolve")));
  const context = createContext(parseContext(readFileSync(String(process.env.TOOLBUS_CONTEXT), "utf8")), askOnChannel);
  try {
    await finish(0, await callFunction(await importFunction(handler), input.slice(handler.length), context));
  } catch (error) {
    await fail(error);
  }
}

/** @param {unknown} message */
async function askOnChannel(message) {
  writeAll(CHANNEL, `${await encode(message)}\n`);
  const chunks = [];
  do {
    const chunk = Buffer.allocUnsafe(1 << 16);
    const length = readSync(CHANNEL, chunk);
    if (length === 0) throw new HostError("the worker has closed the call's channel");
    chunks.push(chunk.subarray(0, length));
  } while (chunks.at(-1)?.at(-1) !== "\n".charCodeAt(0));
  return parseAnswer(Buffer.concat(chunks).toString());
}
