// Builds the context of a call, for a worker and for `fakeContext`.

import { ContextError } from "./errors.js";

/**
 * @typedef {{ ok: true, documents?: import("./index.js").Document[] } | { ok: false, code: string, error: string }} Answer
 * @typedef {object} Message
 * @property {unknown} [checkpoint]
 * @property {number} [progress]
 * @property {string} [message]
 * @property {{ title?: string, url?: string }} [source]
 * @property {{ refs?: string[], query?: string }} [document]
 */

/**
 * @param {import("./index.js").ContextFields} fields
 * @param {(message: Message) => Answer | Promise<Answer>} exchange Sends the worker a message, and returns its answer.
 * @returns {import("./index.js").Context}
 */
export function createContext(fields, exchange) {
  /** @param {Message} message */
  async function ask(message) {
    const answer = await exchange(message);
    if (!answer.ok) throw new ContextError(answer.code, answer.error);
    return answer;
  }
  return {
    ...fields,
    save: async (state, options) => void (await ask({ checkpoint: state ?? null, ...options })),
    progress: async (percent, message) => void (await ask({ progress: percent, message })),
    source: async (source) => void (await ask({ source })),
    read: async (wanted) => (await ask({ document: wanted })).documents ?? [],
  };
}
