// A call that has been started: its outcome, its events and its cancel.

import { buildError, timeoutError, WRONG_STATE } from "./errors.js";
import { parse } from "./json.js";
import { Deadline, sleep } from "./transport.js";

/** @import * as Api from "./index.js" */
/** @import { Transport } from "./transport.js" */

const POLL_MS = 200;
const APPROVAL_POLL_MS = 2000;
// The names of the artifacts that hold a result which was too large for its response.
const JSON_RESULT = "result.json";
const TEXT_RESULT = "result.txt";
const CAVEATS = {
  masked: "some of its values were masked",
  truncated: "there is more than it holds",
  result_repaired: "a broken character or a repeated key in it was repaired",
};

/** @implements {Api.Call} */
export class Call {
  #transport;

  /**
   * @param {Transport} transport
   * @param {string} id
   */
  constructor(transport, id) {
    this.#transport = transport;
    this.id = id;
  }

  /** @type {Api.Call["result"]} */
  async result(options) {
    return bareResult(await this.response(options));
  }

  /** @type {Api.Call["response"]} */
  async response({ timeout, signal } = {}) {
    const deadline = new Deadline(timeout);
    for (;;) {
      const response = await this.responseSoFar(deadline.nextWait(), signal);
      if (isFinished(response)) return withWholeResult(this.#transport, response);
      if (!deadline.nextWait()) throw timeoutError(this.id);
    }
  }

  /**
   * @param {number} wait
   * @param {AbortSignal} [signal]
   * @returns {Promise<Api.Response>}
   */
  async responseSoFar(wait, signal) {
    const reply = await this.#transport.send(this.path("/response"), {
      query: { wait },
      signal,
      invocationId: this.id,
    });
    // A wait can be refused while its call goes on, as when a token expires, so the error names the call.
    reply.throwIfRefused(this.id);
    return reply.json();
  }

  /** @type {Api.Call["status"]} */
  async status() {
    return (await this.#transport.send(this.path("/status"))).json().status;
  }

  /** @type {Api.Call["cancel"]} */
  async cancel() {
    const { agent_did, user_id } = this.#transport.caller;
    const reply = await this.#transport.send(this.path("/cancel"), { method: "POST", query: { agent_did, user_id } });
    if (reply.isRefusedWith(WRONG_STATE)) return this.responseSoFar(0);
    // The route gives a refused call the status of its refusal, though this request has succeeded.
    return reply.refusal?.recorded ? reply.refusal : reply.json();
  }

  /**
   * The events are read from the call's record, so that none is missed however late the reader starts.
   * @param {Api.WaitOptions} [options]
   * @returns {AsyncGenerator<Api.CallEvent>}
   */
  async *events({ timeout, signal } = {}) {
    const deadline = new Deadline(timeout);
    const seen = new Set();
    let lastProgress = "null";
    for (;;) {
      const record = (await this.#transport.send(this.path(""), { signal })).json();
      const awaitsApproval = record.status === "pending_approval";
      for (const { event, attempt } of [
        ...record.timeline,
        ...(awaitsApproval ? [{ event: "approval_required" }] : []),
      ]) {
        if (!seen.has(`${event} ${attempt}`)) yield { type: event };
        seen.add(`${event} ${attempt}`);
      }
      if (record.progress && JSON.stringify(record.progress) !== lastProgress) {
        lastProgress = JSON.stringify(record.progress);
        yield { type: "progress", ...record.progress };
      }
      if (isFinished(record)) return;
      if (!deadline.nextWait()) throw timeoutError(this.id);
      await sleep(awaitsApproval ? APPROVAL_POLL_MS : POLL_MS);
    }
  }

  /** @param {string} ending */
  path(ending) {
    return `/v1/executions/${encodeURIComponent(this.id)}${ending}`;
  }
}

/** @param {{ status: string }} response */
export function isFinished({ status }) {
  return !["pending", "pending_approval", "running"].includes(status);
}

/**
 * Returns the result, or throws the error. The response's flags would be lost here, so each becomes a warning.
 * @template Result
 * @param {Api.Response} response
 */
export function bareResult({ error, invocation_id, tool_id, result, execution_metadata }) {
  if (error) throw buildError(error, invocation_id);
  for (const [flag, caveat] of Object.entries(CAVEATS)) {
    if (execution_metadata[flag]) console.warn(`toolbus: the result of ${tool_id} is flagged \`${flag}\`: ${caveat}`);
  }
  return /** @type {Result} */ (result);
}

/**
 * Fetches a result that was too large for its response.
 * @param {Transport} transport
 * @param {Api.Response} response
 */
export async function withWholeResult(transport, response) {
  const { $artifact: id, name = "" } = response.artifacts.at(-1) ?? {};
  if (!id || ![JSON_RESULT, TEXT_RESULT].includes(name) || Object(response.result).$artifact !== id) return response;
  const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(await download(transport, id));
  return { ...response, result: name === JSON_RESULT ? parse(text) : text };
}

/**
 * @param {Transport} transport
 * @param {string} id
 */
export async function download(transport, id) {
  const reply = await transport.send(`/v1/artifacts/${encodeURIComponent(id)}`);
  reply.throwIfRefused();
  return reply.content;
}
