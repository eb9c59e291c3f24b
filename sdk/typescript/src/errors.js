// Node may load this file once for `import` and again for `require`, so a worker knows a ToolError by its mark.

const MARK = Symbol.for("toolbus.ToolError");

export class ToolError extends Error {
  name = "ToolError";
  [MARK] = true;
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
