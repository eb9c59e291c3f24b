// Builds the context of a call, for a worker and for `fakeContext`.

import { createCaller, snapshot } from "./child_calls.js";
import { ContextError } from "./errors.js";

// A worker's host reads and writes the numbers in answers with these.
export { LongNumber, parse } from "./json.js";

/**
 * @typedef {object} Success
 * @property {true} ok
 * @property {import("./index.js").Document[]} [documents]
 * @property {unknown} [result]
 * @property {string[]} [notices]
 * @property {Answer[]} [answers]
 * @property {unknown} [value]
 */

/**
 * @typedef {object} Failure
 * @property {false} ok
 * @property {string} code
 * @property {string} error
 * @property {boolean} [retryable]
 * @property {Record<string, unknown> | null} [details]
 * @property {string} [invocation_id]
 */

/**
 * @typedef {Success | Failure} Answer
 * @typedef {(message: Message) => Answer | Promise<Answer>} Exchange
 * @typedef {object} Message
 * @property {unknown} [checkpoint]
 * @property {number} [progress]
 * @property {string} [message]
 * @property {{ title?: string, url?: string }} [source]
 * @property {{ refs?: string[], query?: string }} [document]
 * @property {import("./child_calls.js").ChildCall} [call]
 * @property {import("./child_calls.js").ChildCall[]} [calls]
 * @property {{ get?: string, set?: string, value?: unknown, expires_in_seconds?: number, delete?: string }} [memory]
 */

/** @type {WeakMap<import("./index.js").Context, () => number>} */
const abandoners = new WeakMap();

/**
 * Drops the calls of other tools that have not been sent. Returns how many calls were unfinished.
 * @param {import("./index.js").Context} context
 */
export function abandonCalls(context) {
  return abandoners.get(context)?.() ?? 0;
}

/**
 * @param {import("./index.js").ContextFields} fields
 * @param {Exchange} exchange Sends the worker a message, and returns its answer.
 * @returns {import("./index.js").Context}
 */
export function createContext(fields, exchange) {
  /** @param {Message} message */
  async function ask(message) {
    const answer = await exchange(message);
    if (!answer.ok) throw new ContextError(answer.code, answer.error);
    return answer;
  }
  const { abandon, ...caller } = createCaller(exchange);
  /** @type {import("./index.js").Context} */
  const context = {
    ...fields,
    save: async (state, options) => void (await ask({ checkpoint: state ?? null, ...options })),
    progress: async (percent, message) => void (await ask({ progress: percent, message })),
    source: async (source) => void (await ask({ source })),
    read: async (wanted) => (await ask({ document: wanted })).documents ?? [],
    ...caller,
    memory: {
      /**
       * @param {string} key
       * @param {unknown} [fallback]
       */
      async get(key, fallback) {
        const answer = await ask({ memory: { get: key } });
        return /** @type {never} */ ("value" in answer ? answer.value : fallback);
      },
      set: async (key, value, options) => void (await ask({ memory: { set: key, value: snapshot(value), ...options } })),
      delete: async (key) => void (await ask({ memory: { delete: key } })),
    },
  };
  abandoners.set(context, abandon);
  return context;
}
