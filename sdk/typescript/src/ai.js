// Gives toolbus's tools to Vercel's AI SDK.

import { dynamicTool, jsonSchema } from "ai";

import { isAnswered, latestDecisions, placeOf } from "./ai_history.js";
import { isFinished } from "./call.js";
import { Client, listAll } from "./client.js";
import { buildError, NOT_FOUND, timeoutError, ToolError, WRONG_STATE } from "./errors.js";
import { stringify } from "./json.js";
import { Deadline, sleep, transports } from "./transport.js";

/** @import { ModelMessage, Tool } from "ai" */
/** @import { ToolCall } from "./ai_history.js" */

/**
 * @typedef {{ type: "text", text: string } | { type: "image", media_type: string, data: string }} Part
 * @typedef {{ invocation_id: string | null, status: string, approval_id: string | null, content: Part[] }} Answer
 * @typedef {{ toolCallId: string, messages: ModelMessage[], abortSignal?: AbortSignal }} Occasion
 * @typedef {{ path: string, place?: string, attemptId?: string }} Address
 */

const WAITING = "Waiting for approval in toolbus: ";
const CHECKPOINT = "Paused so that the messages can be stored before this call runs.";
const APPROVAL_POLL_MS = 1000;
/** JavaScript writes a number from here on with an exponent, as a model would. */
const MIN_EXPONENTIAL = 1e21;
const ROUNDED =
  "E3401: a number in the arguments has too many digits for JavaScript, so the tool was not called. " +
  "Call it again with that number as a string.";
const NO_OUTCOME =
  "the outcome of this call could not be learned. It may have acted, or may still act, so do not make it again. " +
  "Tell the user that.";

/** @type {typeof import("./ai.js").getTools} */
export async function getTools({ client = new Client(), search, pause = true, checkpoint = false, ...options } = {}) {
  const adapter = new Adapter(client, options);
  /** @type {import("./ai.js").ToolSettings} */
  const settings = {
    tools: {},
    toolApproval: {},
    prepareStep: ({ messages }) => adapter.enforceDenials(messages),
  };
  for (const { name, description, parameters } of await adapter.list(search)) {
    settings.tools[name] = dynamicTool({
      description,
      inputSchema: jsonSchema(parameters),
      strict: false,
      execute: (input, occasion) => adapter.run(name, input, occasion),
      toModelOutput: ({ output }) => toModelOutput(/** @type {Answer} */ (output)),
    });
    if (!pause && !checkpoint) continue;
    settings.toolApproval[name] = async (input, occasion) => {
      const id = pause && (await adapter.requestApproval(name, input, occasion));
      if (id) return { type: "user-approval", reason: WAITING + id };
      return checkpoint ? { type: "user-approval", reason: CHECKPOINT } : "not-applicable";
    };
  }
  return settings;
}

/** @type {typeof import("./ai.js").approvalId} */
export function approvalId({ reason }) {
  return reason?.startsWith(WAITING) ? reason.slice(WAITING.length) : undefined;
}

class Adapter {
  #client;
  #transport;
  #options;

  /**
   * @param {import("./index.js").Client} client
   * @param {import("./ai.js").AdapterOptions} options
   */
  constructor(client, options) {
    const transport = transports.get(client);
    if (!transport) throw new TypeError("`client` must be a Client of this package");
    const unknown = Object.keys(options).find((name) => !["conversation", "images", "timeout"].includes(name));
    if (unknown) throw new TypeError(`getTools has no option ${unknown}`);
    if (typeof (options.conversation ?? "") !== "string") throw new TypeError("`conversation` must be a string");
    this.#client = client;
    this.#transport = transport;
    this.#options = options;
  }

  /** @param {boolean} [search] */
  async list(search) {
    const tools = search === undefined ? undefined : search ? "search" : "all";
    const items = await listAll(this.#transport, "/v1/tools", { ...this.#transport.caller, format: "openai", tools });
    // A schema may hold a BigInt, which the SDK could not send to a model.
    return items.map((item) => JSON.parse(stringify(item.function)));
  }

  /**
   * Makes the call only if it must wait for approval, and returns the id to decide on.
   * @param {string} name
   * @param {unknown} input
   * @param {Occasion} occasion
   */
  async requestApproval(name, input, occasion) {
    if (hasLostDigits(input)) return null;
    const address = await this.#locate(name, occasion);
    const answer = await this.#post(address, { name, arguments: input, only_for_approval: true });
    return answer.approval_id;
  }

  /**
   * @param {string} name
   * @param {unknown} input
   * @param {Occasion} occasion
   * @returns {Promise<Answer>}
   */
  async run(name, input, occasion) {
    if (hasLostDigits(input)) return failure(ROUNDED);
    try {
      // The next step begins only after this call, which may wait for a long time.
      await this.#cancelDeniedCalls(occasion.messages);
      const address = await this.#locate(name, occasion);
      const deadline = new Deadline(this.#options.timeout);
      for (;;) {
        const answer = await this.#post(address, { name, arguments: input }, deadline.nextWait(), occasion.abortSignal);
        if (isFinished(answer)) return answer;
        if (!deadline.nextWait()) throw timeoutError(answer.invocation_id);
        if (answer.approval_id) await sleep(APPROVAL_POLL_MS);
      }
    } catch (error) {
      // The SDK would show the model this error, and the model would take it for a call that failed.
      if (error instanceof ToolError) return failure(`${error.code}: ${NO_OUTCOME}`);
      throw error;
    }
  }

  /**
   * Ends the run if a denied call has started, so that the model is not told otherwise.
   * @param {ModelMessage[]} messages
   */
  async enforceDenials(messages) {
    const [id] = await this.#cancelDeniedCalls(messages);
    if (!id) return undefined;
    const message =
      `the call ${id} cannot be denied, since it has already started. ` +
      "Resume with it approved, so that the model learns its outcome";
    throw buildError({ code: WRONG_STATE, message }, id);
  }

  /**
   * No tool is told that its call was denied, and an approver could still let the call run. This returns the ids of the
   * calls for which it is too late.
   * @param {ModelMessage[]} messages
   */
  async #cancelDeniedCalls(messages) {
    const started = [];
    for (const { request, call, approved, earlierMessages } of latestDecisions(messages)) {
      if (approved) continue;
      // A pause without an id may have been resumed once before, by a process that then crashed.
      const id = approvalId(request) ?? (call && (await this.#find(await this.#addressOf(call, earlierMessages))));
      if (id && (await this.#client.get(id).cancel()).attempts > 0) started.push(id);
    }
    return started;
  }

  /**
   * @param {string} toolName
   * @param {Occasion} occasion
   * @returns {Promise<Address>}
   */
  async #locate(toolName, { toolCallId, messages }) {
    const call = { toolCallId, toolName };
    const address = await this.#addressOf(call, messages);
    const decision = latestDecisions(messages).find(({ request }) => request.toolCallId === toolCallId);
    const pausedId = decision && approvalId(decision.request);
    // Once the resumed call has its result, the same id belongs to a new call.
    if (!pausedId || isAnswered(call, messages)) return { ...address, attemptId: crypto.randomUUID() };
    // This resumes a call that exists. If it is not at this place, messages have been dropped since.
    return (await this.#find(address)) === pausedId ? address : { path: address.path };
  }

  /**
   * @param {ToolCall} call
   * @param {ModelMessage[]} messages
   * @returns {Promise<Address>}
   */
  async #addressOf(call, messages) {
    const place = await digest([this.#options.conversation, ...placeOf(call, messages)]);
    return { path: `/v1/agent-calls/${await digest(call.toolCallId)}`, place };
  }

  /**
   * Returns the id of the newest call at an address.
   * @param {Address} address
   * @returns {Promise<string | undefined>}
   */
  async #find({ path, place }) {
    const reply = await this.#transport.send(path, { query: { ...this.#transport.caller, place } });
    return reply.isRefusedWith(NOT_FOUND) ? undefined : reply.json().invocation_id;
  }

  /**
   * @param {Address} address
   * @param {object} call
   * @param {number} [wait]
   * @param {AbortSignal} [signal]
   * @returns {Promise<Answer>}
   */
  async #post({ path, place, attemptId }, call, wait, signal) {
    const query = { ...this.#transport.caller, place, wait, images: this.#options.images };
    const body = stringify({ ...call, attempt_id: attemptId });
    return (await this.#transport.send(path, { method: "POST", query, body, signal })).json();
  }
}

/**
 * @param {string} text
 * @returns {Answer}
 */
function failure(text) {
  return { invocation_id: null, status: "error", approval_id: null, content: [{ type: "text", text }] };
}

/**
 * The SDK has parsed the model's arguments, so a long integer is already rounded.
 * @param {unknown} value
 * @returns {boolean}
 */
function hasLostDigits(value) {
  if (typeof value !== "number") return typeof value === "object" && Object.values(value ?? {}).some(hasLostDigits);
  const isShort =
    Number.isFinite(value) && Math.abs(value) >= MIN_EXPONENTIAL && Number(value.toPrecision(15)) === value;
  return Math.abs(value) > Number.MAX_SAFE_INTEGER && !isShort;
}

/**
 * @param {Answer} answer
 * @returns {Awaited<ReturnType<NonNullable<Tool["toModelOutput"]>>>}
 */
function toModelOutput({ status, content }) {
  if (content.every((part) => part.type === "text")) {
    return { type: status === "success" ? "text" : "error-text", value: content.map((part) => part.text).join("\n") };
  }
  return {
    type: "content",
    value: content.map((part) =>
      part.type === "text"
        ? part
        : { type: "file", mediaType: part.media_type, data: { type: "data", data: part.data } },
    ),
  };
}

/** @param {unknown} value */
async function digest(value) {
  const hash = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(JSON.stringify(value)));
  return Array.from(new Uint8Array(hash, 0, 16), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
