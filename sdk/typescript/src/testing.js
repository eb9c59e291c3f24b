import { createHash } from "node:crypto";

import { snapshot } from "./child_calls.js";
import { createContext } from "./context.js";
import { TOOL_NOT_FOUND, ToolError } from "./errors.js";

/** @type {typeof import("./testing.js").fakeContext} */
export function fakeContext({ library = {}, tools = {}, memory = {}, ...fields } = {}) {
  /** @type {Omit<import("./testing.js").FakeContext, keyof import("./index.js").Context>} */
  const recorded = {
    progress_reports: [],
    sources: [],
    checkpoints: [],
    calls: [],
    remembered: new Map(Object.entries(snapshot(memory))),
  };
  const defaults = {
    invocation_id: "test",
    tool_id: "test",
    tool_version: null,
    attempt: 1,
    deadline: new Date(Date.now() + 30_000).toISOString(),
    tenant_id: "test",
    agent_did: null,
    session_id: null,
    project_id: null,
    user_id: null,
    claimed_user_id: null,
    tool_context: null,
    fencing_token: null,
    traceparent: null,
    checkpoint: null,
    documents: [],
  };
  /** @param {import("./child_calls.js").ChildCall} call */
  function recordAndCall(call) {
    recorded.calls.push([call.tool_id, snapshot(call.parameters)]);
    return callTool(tools, call);
  }
  const context = createContext({ ...defaults, ...fields }, async (request) => {
    if (request.call) return recordAndCall(request.call);
    if (request.calls) return { ok: true, answers: await Promise.all(request.calls.map(recordAndCall)) };
    if (request.memory) return useMemory(recorded.remembered, request.memory);
    const { checkpoint, progress = NaN, message, source, document } = request;
    if (document) return findDocuments(library, document);
    if (checkpoint !== undefined) recorded.checkpoints.push(structuredClone(checkpoint));
    else if (source) recorded.sources.push(source);
    else if (progress >= 0 && progress <= 100) recorded.progress_reports.push([progress, message]);
    else return { ok: false, code: "E3405", error: "expected a `progress` from 0 to 100" };
    return { ok: true };
  });
  return { ...context, ...recorded };
}

/**
 * Any error but a ToolError reaches the test, so that a fake's failed assertion is not swallowed.
 * @param {NonNullable<import("./testing.js").Fakes["tools"]>} tools
 * @param {import("./child_calls.js").ChildCall} call
 * @returns {Promise<import("./context.js").Answer>}
 */
async function callTool(tools, { tool_id, parameters }) {
  if (!Object.hasOwn(tools, tool_id)) {
    return { ok: false, code: TOOL_NOT_FOUND, error: `the fake context has no tool ${tool_id}` };
  }
  try {
    return { ok: true, result: (await tools[tool_id](/** @type {never} */ (parameters))) ?? null };
  } catch (error) {
    if (!(error instanceof ToolError)) throw error;
    return { ok: false, code: error.code, error: error.message, retryable: error.retryable, details: error.details };
  }
}

/**
 * @param {Map<string, unknown>} remembered
 * @param {NonNullable<import("./context.js").Message["memory"]>} request
 * @returns {import("./context.js").Answer}
 */
function useMemory(remembered, request) {
  if (request.set !== undefined) remembered.set(request.set, request.value);
  if (request.delete !== undefined) remembered.delete(request.delete);
  if (request.get !== undefined && remembered.has(request.get)) {
    return { ok: true, value: snapshot(remembered.get(request.get)) };
  }
  return { ok: true };
}

/**
 * @param {Record<string, string>} library
 * @param {{ refs?: string[], query?: string }} wanted
 * @returns {import("./context.js").Answer}
 */
function findDocuments(library, { refs = [], query }) {
  const missing = refs.find((ref) => !Object.hasOwn(library, ref));
  if (missing !== undefined) return { ok: false, code: "E3501", error: `the library has no document ${missing}` };
  const matches = Object.keys(library).filter((ref) => query && library[ref].toLowerCase().includes(query.toLowerCase()));
  const documents = [...new Set([...refs, ...matches])].map((ref) => {
    return { ref, text: library[ref], sha256: createHash("sha256").update(library[ref]).digest("hex") };
  });
  return { ok: true, documents };
}
