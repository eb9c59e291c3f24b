// Makes a tool's calls of other tools, and reads their answers.

import { buildError } from "./errors.js";
import { parse, stringify } from "./json.js";

/** The most calls that a worker takes in one request. */
const MAX_CALLS_PER_REQUEST = 1000;
const FILE_ADVICE = "a file cannot be sent from a tool, so pass its text, or a reference that another call has returned";

/**
 * @typedef {import("./context.js").Answer} Answer
 * @typedef {{ tool_id: string, parameters: unknown, tool_version?: string }} ChildCall
 * @typedef {{ call: ChildCall, resolve: (answer: Answer) => void, reject: (error: unknown) => void }} UnsentCall
 */

/**
 * Copies a value as JSON would, so that a change made before it is sent has no effect.
 * @param {unknown} value
 */
export function snapshot(value) {
  return parse(stringify(value ?? null, FILE_ADVICE));
}

/**
 * A worker takes one request of a call at a time, so the calls of one tick go in one request.
 * @param {import("./context.js").Exchange} exchange
 * @returns {Pick<import("./index.js").Context, "call" | "gather"> & { abandon: () => number }}
 */
export function createCaller(exchange) {
  /** @type {UnsentCall[]} */
  const unsent = [];
  let unfinished = 0;

  function flush() {
    while (unsent.length > 0) void sendBatch(exchange, unsent.splice(0, MAX_CALLS_PER_REQUEST));
  }

  /** @param {ChildCall} call */
  async function send(call) {
    // This runs once every promise that is already settled has had its turn.
    if (unsent.length === 0) queueMicrotask(() => process.nextTick(flush));
    unfinished += 1;
    try {
      return readAnswer(call.tool_id, await new Promise((resolve, reject) => unsent.push({ call, resolve, reject })));
    } finally {
      unfinished -= 1;
    }
  }

  return {
    abandon() {
      unsent.length = 0;
      return unfinished;
    },
    call: async (toolId, parameters, { version } = {}) => /** @type {never} */ (send(buildCall(toolId, parameters, version))),
    async gather(pairs, { return_exceptions = false } = {}) {
      const calls = Array.from(pairs, (pair) => {
        if (!Array.isArray(pair)) throw new TypeError('gather takes pairs, as in gather([["tool_id", { a: 1 }]])');
        return buildCall(pair[0], pair[1]);
      });
      const outcomes = await Promise.allSettled(calls.map(send));
      return outcomes.map((outcome) => {
        if (outcome.status === "fulfilled") return outcome.value;
        if (return_exceptions) return outcome.reason;
        throw outcome.reason;
      });
    },
  };
}

/**
 * @param {string} toolId
 * @param {unknown} parameters
 * @param {string} [version]
 * @returns {ChildCall}
 */
function buildCall(toolId, parameters, version) {
  if (typeof toolId !== "string") throw new TypeError("a tool's id must be a string");
  return { tool_id: toolId, parameters: snapshot(parameters ?? {}), tool_version: version };
}

/**
 * The refusal of a request is the answer to each of its calls.
 * @param {import("./context.js").Exchange} exchange
 * @param {UnsentCall[]} batch
 */
async function sendBatch(exchange, batch) {
  const calls = batch.map(({ call }) => call);
  try {
    const answer = await exchange(calls.length === 1 ? { call: calls[0] } : { calls });
    const answers = answer.ok ? answer.answers : undefined;
    batch.forEach(({ resolve }, index) => resolve(answers?.[index] ?? answer));
  } catch (error) {
    for (const { reject } of batch) reject(error);
  }
}

/**
 * @param {string} toolId
 * @param {Answer} answer
 */
function readAnswer(toolId, answer) {
  if (!answer.ok) {
    const { code, retryable, details, invocation_id } = answer;
    const message = `the call of \`${toolId}\` failed: ${answer.error}`;
    const error = buildError({ code, message, retryable, details: details ?? {} }, invocation_id);
    throw Object.assign(error, { tool_id: toolId });
  }
  for (const notice of answer.notices ?? []) process.emitWarning(`${toolId}: ${notice}`, "ResultWarning");
  return answer.result;
}
