// Tells the worker why a call has failed. The stack goes to the log, and a short report takes the result's place.

import { inspect } from "node:util";

const BAD_INPUT = 64;
const NOT_APPROVED = "E3210";

/** The tool's author must change something. The message says what, and needs no stack. */
export class HostError extends Error {}

export class InvalidParameters extends Error {
  /** @param {readonly import("toolbus").Issue[]} issues */
  constructor(issues) {
    super();
    this.problems = issues.map((issue) => [pointerOf(issue), issue.message]);
  }
}

/** @param {import("toolbus").Issue} issue */
export function pointerOf({ path = [] }) {
  const steps = Array.from(path, (step) => String(typeof step === "object" ? step.key : step));
  return steps.map((step) => `/${step.replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
}

/**
 * Logs `error`. Returns the exit code that it stands for, and the report that `sandbox/host.rs` reads.
 * @param {unknown} error
 * @returns {[number, string]}
 */
export function reportFailure(error) {
  if (error instanceof InvalidParameters) return [BAD_INPUT, JSON.stringify({ parameters: error.problems.slice(0, 20) })];
  if (error instanceof Error && Symbol.for("toolbus.ToolError") in error && isCallersMistake(error)) {
    return [BAD_INPUT, JSON.stringify({ message: error.message.toWellFormed() })];
  }
  if (!(error instanceof HostError)) console.error(error);
  return [1, JSON.stringify({ message: summarize(error) })];
}

/**
 * A child's failure is the calling tool's own. A denied approval is not, and another attempt would ask again.
 * @param {Error & { tool_id?: string, code?: string }} error
 */
function isCallersMistake(error) {
  return error.tool_id === undefined || error.code === NOT_APPROVED;
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function summarize(error) {
  if (!(error instanceof Error)) return typeof error === "string" ? error.toWellFormed() : inspect(error);
  const text = error.message.replace(/(?<![\w/])(?:file:\/\/)?(\/[^\s'"]+)/g, shortenPath).toWellFormed();
  if (error instanceof HostError) return text;
  // All that `fetch` itself says is "fetch failed".
  const cause = error.cause instanceof Error ? ` (${error.cause.message.toWellFormed()})` : "";
  return `${error.name}: ${text}${cause}`;
}

/**
 * @param {string} match
 * @param {string} path
 */
function shortenPath(match, path) {
  const root = `${process.cwd()}/`;
  return path.startsWith(root) ? path.slice(root.length) : match;
}
