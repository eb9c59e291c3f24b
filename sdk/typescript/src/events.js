// Reads `/v1/events`, and resumes it after the last event when its connection ends.

import { parse } from "./json.js";
import { describe, Outage, Reply } from "./transport.js";

/**
 * @param {import("./transport.js").Transport} transport
 * @param {{ after?: string, signal?: AbortSignal }} options
 * @returns {AsyncGenerator<import("./index.js").BusEvent>}
 */
export async function* followEvents(transport, { after: position, signal }) {
  let outage = new Outage(transport);
  for (;;) {
    const request = await transport.build("/v1/events", {
      headers: position ? { "last-event-id": position } : {},
      signal,
    });
    let problem = "the stream has ended";
    let refusal;
    try {
      const response = await transport.fetch(request);
      if (response.ok && response.body) {
        for await (const { id, event, data } of readFrames(response.body)) {
          outage = new Outage(transport);
          position = id ?? position;
          if (event === "gap") yield { type: "gap" };
          else if (data) yield { ...parse(data), position };
        }
      } else {
        refusal = new Reply(response, new Uint8Array(await response.arrayBuffer()), false);
      }
    } catch (error) {
      problem = describe(error);
    }
    if (refusal && !refusal.transientProblem()) refusal.throwIfRefused();
    await outage.pause(refusal?.transientProblem() ?? problem, signal);
  }
}

/**
 * Yields the fields of each server-sent event. A coordinator writes each field on one line.
 * @param {ReadableStream<Uint8Array>} body
 * @returns {AsyncGenerator<Record<string, string | undefined>>}
 */
async function* readFrames(body) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const chunk of body) {
    const frames = (rest + decoder.decode(chunk, { stream: true })).split("\n\n");
    rest = frames.pop() ?? "";
    for (const frame of frames) {
      yield Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2)));
    }
  }
}
