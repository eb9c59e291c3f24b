// Imports a tool's function, and then runs each call that the worker sends. `function/frame.rs` has the protocol.

import { Socket } from "node:net";
import { types } from "node:util";

import { INPUT } from "./descriptors.mjs";
import { reportFailure } from "./failures.mjs";
import { callFunction, importFunction } from "./function.mjs";
import { Call, keepCallsApart, running, sendFrame } from "./resident_call.mjs";

/** @param {{ handler: string }} settings */
export async function main({ handler }) {
  keepCallsApart();
  const tool = await importFunction(handler);
  sendFrame("ready", types.isAsyncFunction(tool.run) ? 1 : 0);
  for await (const { kind, number, parts } of readFrames(new Socket({ fd: INPUT, writable: false }))) {
    // A promise cannot be cancelled, so the worker replaces a process whose call does not end.
    if (kind === "answer") running.get(number)?.receiveAnswer(parts[0]);
    if (kind === "call") {
      const call = new Call(number, parts[0]);
      void call.run(() =>
        callFunction(tool, parts[1], call.context).then((result) => [0, result], reportFailure),
      );
    }
  }
  process.exit(0);
}

/** @param {AsyncIterable<Buffer>} input */
async function* readFrames(input) {
  /** @type {Buffer[]} */
  let chunks = [];
  let missing = 0;
  for await (const chunk of input) {
    chunks.push(chunk);
    missing -= chunk.length;
    if (missing > 0) continue;
    let unread = Buffer.concat(chunks);
    for (let end = unread.indexOf("\n"); end >= 0; end = unread.indexOf("\n")) {
      const [kind, ...numbers] = unread.toString("latin1", 0, end).split(" ");
      const [number, ...lengths] = numbers.map(Number);
      let position = end + 1;
      missing = lengths.reduce((sum, length) => sum + length, position) - unread.length;
      if (missing > 0) break;
      const parts = lengths.map((length) => unread.toString("utf8", position, (position += length)));
      unread = unread.subarray(position);
      yield { kind, number, parts };
    }
    chunks = [unread];
  }
}
