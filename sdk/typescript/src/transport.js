// Sends requests to a coordinator, and sends them again until one answers.

import { buildError, INVALID_KEY, MALFORMED, TOO_MANY_CALLS, UNAVAILABLE } from "./errors.js";
import { parse } from "./json.js";

const DEFAULT_URL = "http://127.0.0.1:7070";
// How long a request is sent again while no coordinator answers. A client that has never reached one is more likely to
// have a wrong address, and says so sooner.
const OUTAGE_MS = 60_000;
const FIRST_CONTACT_MS = 10_000;
const FIRST_RESEND_DELAY_MS = 50;
const MAX_RESEND_DELAY_MS = 2000;
/** How long a coordinator is asked to hold one request. It is below the usual timeouts of proxies. */
const MAX_WAIT_MS = 20_000;
const REQUEST_TIMEOUT_MS = MAX_WAIT_MS + 20_000;
const TRANSFER_TIMEOUT_MS = 600_000;
const DEFAULT_TIMEOUT_SECONDS = 3600;
const NOT_CONNECTED = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "EHOSTUNREACH", "UND_ERR_CONNECT_TIMEOUT"];

/**
 * @typedef {object} Request
 * @property {string} [method]
 * @property {Record<string, unknown>} [query]
 * @property {string | Blob} [body]
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 * @property {string} [invocationId] The call that this request may make, or asks about.
 */

/** The transport of each client, for the adapters. */
export const transports = /** @type {WeakMap<object, Transport>} */ (new WeakMap());

export class Transport {
  #key;
  hasReachedCoordinator = false;

  /** @param {import("./index.js").ClientOptions} options */
  constructor({ url, key, ...caller }) {
    const unknown = Object.keys(caller).find(
      (name) => !["agent_did", "user_id", "project_id", "session_id"].includes(name),
    );
    if (unknown) throw new TypeError(`a client has no option ${unknown}`);
    const env = globalThis.process?.env ?? {};
    const dev = readDevVariables(env);
    this.url = String(url || env.TOOLBUS_URL || dev.TOOLBUS_URL || DEFAULT_URL).replace(/\/$/, "");
    if (!/^https?:\/\//.test(this.url))
      throw new TypeError("the coordinator's URL must begin with http:// or https://");
    if (/^\w+:\/\/[^/]*@/.test(this.url))
      throw new TypeError("the coordinator's URL may not have a user or a password");
    // The local key is never sent to another address.
    this.#key = key ?? (env.TOOLBUS_KEY || (this.url === dev.TOOLBUS_URL ? dev.TOOLBUS_KEY : undefined));
    this.caller = caller;
  }

  /**
   * Every request is safe to repeat: a call has its id, and a file is stored by its hash.
   * @param {string} path
   * @param {Request} [request]
   */
  async send(path, request = {}) {
    const outage = new Outage(this, request.invocationId);
    const timeoutMs = path.startsWith("/v1/artifacts") ? TRANSFER_TIMEOUT_MS : REQUEST_TIMEOUT_MS;
    for (;;) {
      const signals = [AbortSignal.timeout(timeoutMs), ...(request.signal ? [request.signal] : [])];
      const built = await this.build(path, { ...request, signal: AbortSignal.any(signals) });
      let problem;
      try {
        const response = await this.fetch(built);
        const reply = new Reply(response, new Uint8Array(await response.arrayBuffer()), outage.hasBegun);
        problem = reply.transientProblem();
        if (problem === undefined) return reply;
      } catch (error) {
        problem = describe(error);
      }
      await outage.pause(problem, request.signal);
    }
  }

  /**
   * @param {string} path
   * @param {Request} request
   */
  async build(path, { query = {}, headers, method, body, signal }) {
    const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
    const search = new URLSearchParams(Object.fromEntries(given.map(([name, value]) => [name, String(value)])));
    const authorization = `Bearer ${await this.#currentKey()}`;
    const init = { method, body, signal, headers: { ...headers, authorization } };
    return { url: `${this.url}${path}?${search}`, init };
  }

  /** @param {{ url: string, init: RequestInit }} request */
  async fetch({ url, init }) {
    try {
      const response = await fetch(url, { ...init, redirect: "manual" });
      this.hasReachedCoordinator = true;
      return response;
    } catch (error) {
      // Once a connection has been made, the address is right and the request may have arrived.
      this.hasReachedCoordinator ||= !NOT_CONNECTED.includes(Object(error).cause?.code);
      throw error;
    }
  }

  async #currentKey() {
    const key = (typeof this.#key === "function" ? await this.#key() : this.#key)?.trim();
    if (key && /^[ -~]+$/.test(key)) return key;
    const message = key
      ? "the key has a character that no key or token has"
      : `there is no key for ${this.url}: set TOOLBUS_KEY, or start \`toolbus dev\` and wait for \`ready\`. ` +
        "If it was given --dir, set TOOLBUS_DIR to that folder";
    throw buildError({ code: INVALID_KEY, message });
  }
}

export class Reply {
  #response;

  /**
   * @param {Response} response
   * @param {Uint8Array} content
   * @param {boolean} wasResent
   */
  constructor(response, content, wasResent) {
    this.#response = response;
    this.content = content;
    this.wasResent = wasResent;
    const body = response.ok ? undefined : this.#parse();
    /** The body of a refusal, unless it comes from something other than toolbus, such as a proxy. */
    this.refusal = /^E\d{4}$/.test(body?.error?.code) ? body : undefined;
  }

  /** Returns the body, or throws the error of a refusal. */
  json() {
    this.throwIfRefused();
    return this.#parse() ?? this.#throwForeign();
  }

  /** @param {string} [invocationId] */
  throwIfRefused(invocationId) {
    if (this.refusal) throw buildError(this.refusal.error, invocationId ?? this.refusal.invocation_id);
    if (!this.#response.ok) this.#throwForeign();
  }

  /** @param {string} code */
  isRefusedWith(code) {
    return this.refusal?.error.code === code;
  }

  /** Describes a failure after which the same request should be sent again. */
  transientProblem() {
    const { status } = this.#response;
    if (!this.refusal) return status >= 500 || [408, 429].includes(status) ? `status ${status}` : undefined;
    const { error, recorded } = this.refusal;
    return [UNAVAILABLE, TOO_MANY_CALLS].includes(error.code) && !recorded
      ? `${error.code}: ${error.message}`
      : undefined;
  }

  #parse() {
    try {
      return parse(new TextDecoder().decode(this.content));
    } catch {
      return undefined;
    }
  }

  #throwForeign() {
    const { url, status } = this.#response;
    throw buildError({
      code: MALFORMED,
      message: `${new URL(url).host} answered with status ${status}, but not as toolbus does`,
    });
  }
}

/** Paces the tries of one request, and gives up when they have failed for too long. */
export class Outage {
  #transport;
  #invocationId;
  #began = 0;
  #delayMs = FIRST_RESEND_DELAY_MS;
  hasBegun = false;

  /**
   * @param {Transport} transport
   * @param {string} [invocationId]
   */
  constructor(transport, invocationId) {
    this.#transport = transport;
    this.#invocationId = invocationId;
  }

  /**
   * @param {string} problem
   * @param {AbortSignal} [signal]
   */
  async pause(problem, signal) {
    signal?.throwIfAborted();
    if (!this.hasBegun) this.#began = performance.now();
    this.hasBegun = true;
    const { url, hasReachedCoordinator } = this.#transport;
    if (performance.now() - this.#began > (hasReachedCoordinator ? OUTAGE_MS : FIRST_CONTACT_MS)) {
      const which = this.#invocationId ? ` with its id, ${this.#invocationId}` : " under the same id";
      const advice = hasReachedCoordinator
        ? `. A call may have been made, so repeat it only${which}`
        : ": start `toolbus dev`, or set TOOLBUS_URL";
      const message = `no coordinator answers at ${new URL(url).host} (${problem})${advice}`;
      throw buildError({ code: UNAVAILABLE, message }, this.#invocationId);
    }
    this.#delayMs = Math.min(2 * this.#delayMs, MAX_RESEND_DELAY_MS);
    await sleep((this.#delayMs * (1 + Math.random())) / 2);
  }
}

export class Deadline {
  #end;

  constructor(seconds = DEFAULT_TIMEOUT_SECONDS) {
    this.#end = performance.now() + seconds * 1000;
  }

  /** For how many seconds the next request may be held. */
  nextWait() {
    return Math.round(Math.max(0, Math.min(this.#end - performance.now(), MAX_WAIT_MS))) / 1000;
  }
}

/** @param {number} ms */
export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** @param {unknown} error A failure of `fetch`, whose cause says what happened. */
export function describe(error) {
  const { cause, message } = Object(error);
  return String(cause?.message || cause?.code || message);
}

/**
 * Node's modules are fetched when they are needed, so that the client also runs where there are none.
 * @param {Record<string, string | undefined>} env
 * @returns {Record<string, string | undefined>}
 */
function readDevVariables(env) {
  const folder = env.TOOLBUS_DIR || `${env.XDG_DATA_HOME || `${env.HOME}/.local/share`}/toolbus/dev`;
  try {
    const text = process.getBuiltinModule("node:fs").readFileSync(`${folder}/env`, "utf8");
    return process.getBuiltinModule("node:util").parseEnv(text);
  } catch {
    return {};
  }
}
