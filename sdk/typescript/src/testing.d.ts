import type { Context, ContextFields } from "./index.js";

/** A context that records what a tool reports. */
export interface FakeContext extends Context {
  progress_reports: [percent: number, message?: string][];
  sources: { title?: string; url?: string }[];
  checkpoints: unknown[];
}

/**
 * Makes a context for a test, as in `fakeContext({ user_id: "u1" })`. `library` holds the text of each document that
 * the tool can read, by its ref.
 */
export function fakeContext(fields?: Partial<ContextFields> & { library?: Record<string, string> }): FakeContext;
