import { createHash } from "node:crypto";

import { createContext } from "./context.js";

/** @type {typeof import("./testing.js").fakeContext} */
export function fakeContext({ library = {}, ...fields } = {}) {
  /** @type {Omit<import("./testing.js").FakeContext, keyof import("./index.js").Context>} */
  const recorded = { progress_reports: [], sources: [], checkpoints: [] };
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
  const context = createContext({ ...defaults, ...fields }, ({ checkpoint, progress = NaN, message, source, document }) => {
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
