// Node may load this file once for `import` and again for `require`, so a worker knows a ToolError by its mark.

const MARK = Symbol.for("toolbus.ToolError");

export class ToolError extends Error {
  name = "ToolError";
  [MARK] = true;
  code = "E3108";
  retryable = false;
  /** @type {Record<string, unknown>} */
  details = {};
  /** @type {string | undefined} */
  invocation_id;
  /** @type {string | undefined} */
  tool_id;
}

export const TOOL_NOT_FOUND = "E3001";
export const TOO_MANY_CALLS = "E3106";
export const NO_OUTCOME_YET = "E3115";
export const NOT_FOUND = "E3150";
export const WRONG_STATE = "E3151";
export const INVALID_KEY = "E3201";
export const NOT_APPROVED = "E3210";
export const MALFORMED = "E3405";
export const UNAVAILABLE = "E3901";

/**
 * @param {{ code: string, message: string, retryable?: boolean, details?: Record<string, unknown> }} error
 * @param {string | null} [invocationId]
 */
export function buildError({ code, message, retryable = false, details = {} }, invocationId) {
  const fields = { code, retryable, details, invocation_id: invocationId ?? undefined };
  return Object.assign(new ToolError(`${code}: ${message}`), fields);
}

/** @param {string | null} id */
export function timeoutError(id) {
  const message = `the call ${id} has no outcome yet. It goes on, so ask for it by its id, and do not repeat it`;
  return buildError({ code: NO_OUTCOME_YET, message }, id);
}

export class ContextError extends Error {
  name = "ContextError";

  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(`${code}: ${message}`);
    this.code = code;
  }
}
