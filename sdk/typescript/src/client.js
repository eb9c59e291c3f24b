// The client over HTTP. Its methods are described in client_types.d.ts.

import { bareResult, Call, download, isFinished, withWholeResult } from "./call.js";
import { NOT_APPROVED, NOT_FOUND, timeoutError, WRONG_STATE } from "./errors.js";
import { followEvents } from "./events.js";
import { stringify } from "./json.js";
import { Deadline, Transport, transports } from "./transport.js";

/** @import * as Api from "./index.js" */

const ARTIFACT_URI = "toolbus://artifacts/";
/** The media types of the files that tools most often get. A tool learns a file's extension from its type. */
const MEDIA_TYPES = new Map([
  ["csv", "text/csv"],
  ["gif", "image/gif"],
  ["html", "text/html"],
  ["jpeg", "image/jpeg"],
  ["jpg", "image/jpeg"],
  ["json", "application/json"],
  ["md", "text/markdown"],
  ["pdf", "application/pdf"],
  ["png", "image/png"],
  ["txt", "text/plain"],
  ["webp", "image/webp"],
  ["xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"],
]);

/** @implements {Api.Client} */
export class Client {
  #transport;

  /** @param {Api.ClientOptions} [options] */
  constructor(options = {}) {
    this.#transport = new Transport(options);
    transports.set(this, this.#transport);
  }

  /** @type {Api.Client["call"]} */
  async call(toolId, parameters, { timeout, signal, ...options } = {}) {
    const deadline = new Deadline(timeout);
    const submit = this.#prepare(toolId, parameters, options);
    let response = await submit(deadline.nextWait(), signal);
    const call = new Call(this.#transport, response.invocation_id);
    while (!isFinished(response)) {
      if (!deadline.nextWait()) throw timeoutError(call.id);
      response = await call.responseSoFar(deadline.nextWait(), signal).catch((error) => {
        // A token cannot read a call for a user whom it only names, but it can send that call again.
        if (error.code === NOT_FOUND) return submit(deadline.nextWait(), signal);
        throw error;
      });
    }
    return bareResult(await withWholeResult(this.#transport, response));
  }

  /** @type {Api.Client["start"]} */
  async start(toolId, parameters, options = {}) {
    const response = await this.#prepare(toolId, parameters, options)(0);
    return this.get(response.invocation_id);
  }

  /** @type {Api.Client["get"]} */
  get(id) {
    return new Call(this.#transport, id);
  }

  /** @type {Api.Client["tools"]} */
  tools() {
    return listAll(this.#transport, "/v1/tools");
  }

  /** @type {Api.Client["search"]} */
  async search(text, filters) {
    const query = { ...this.#transport.caller, session_id: undefined };
    const body = stringify({ query: text, ...filters });
    return (await this.#transport.send("/v1/tools/search", { method: "POST", query, body })).json().items;
  }

  /** @type {Api.Client["upload"]} */
  async upload(source, { name, media_type } = {}) {
    let content = source;
    if (typeof content === "string") {
      name ??= process.getBuiltinModule("node:path").basename(content);
      content = await process.getBuiltinModule("node:fs/promises").readFile(content);
    }
    const body = content instanceof Blob ? content : new Blob([content]);
    name ??= body instanceof File ? body.name : undefined;
    const guessed = MEDIA_TYPES.get(name?.split(".").at(-1)?.toLowerCase() ?? "");
    const headers = { "content-type": media_type || body.type || guessed || "application/octet-stream" };
    const artifact = (
      await this.#transport.send("/v1/artifacts", { method: "POST", query: { name }, body, headers })
    ).json();
    return { ...artifact, uri: ARTIFACT_URI + artifact.$artifact };
  }

  /** @type {Api.Client["download"]} */
  download(artifact) {
    return download(
      this.#transport,
      typeof artifact === "string" ? artifact.replace(ARTIFACT_URI, "") : artifact.$artifact,
    );
  }

  /** @type {Api.Client["approvals"]} */
  approvals() {
    return listAll(this.#transport, "/v1/approvals");
  }

  /** @type {Api.Client["approve"]} */
  approve(id, reason) {
    return this.#decide(id, "approve", reason);
  }

  /** @type {Api.Client["reject"]} */
  reject(id, reason) {
    return this.#decide(id, "reject", reason);
  }

  /** @type {Api.Client["mintToken"]} */
  async mintToken(claims = {}) {
    return (await this.#transport.send("/v1/tokens", { method: "POST", body: stringify(claims) })).json();
  }

  /** @type {Api.Client["revokeToken"]} */
  async revokeToken(id) {
    (await this.#transport.send(`/v1/tokens/${encodeURIComponent(id)}`, { method: "DELETE" })).throwIfRefused();
  }

  /** @type {Api.Client["events"]} */
  events(options = {}) {
    return followEvents(this.#transport, options);
  }

  /**
   * Returns a function that sends the request, always with the same id and content.
   * @param {string} toolId
   * @param {unknown} parameters
   * @param {Api.CallOptions} options
   * @returns {(wait: number, signal?: AbortSignal) => Promise<Api.Response>}
   */
  #prepare(toolId, parameters, { id = crypto.randomUUID(), ...fields }) {
    const transport = this.#transport;
    const body = stringify({
      ...fields,
      invocation_id: id,
      tool_id: toolId,
      parameters,
      agent_context: transport.caller,
    });
    return async (wait, signal) =>
      (
        await transport.send("/v1/executions", { method: "POST", query: { wait }, body, signal, invocationId: id })
      ).json();
  }

  /**
   * @param {string} id
   * @param {"approve" | "reject"} decision
   * @param {string} [reason]
   */
  async #decide(id, decision, reason) {
    const call = new Call(this.#transport, id);
    const reply = await this.#transport.send(call.path(`/${decision}`), {
      method: "POST",
      body: stringify({ reason }),
    });
    if (reply.wasResent && reply.isRefusedWith(WRONG_STATE)) {
      // The first try may have arrived, and only its reply been lost.
      const response = await call.responseSoFar(0);
      const isRejected = response.error?.code === NOT_APPROVED;
      if (isRejected === (decision === "reject") && response.status !== "cancelled") return response;
    }
    return reply.json();
  }
}

/**
 * @param {Transport} transport
 * @param {string} path
 * @param {Record<string, unknown>} [query]
 */
export async function listAll(transport, path, query) {
  const items = [];
  let cursor;
  do {
    const page = (await transport.send(path, { query: { ...query, cursor } })).json();
    items.push(...page.items);
    cursor = page.next_cursor;
  } while (cursor);
  return items;
}
