import type { Context, ContextFields } from "./index.js";

/** A context that records what a tool reports. */
export interface FakeContext extends Context {
  progress_reports: [percent: number, message?: string][];
  sources: { title?: string; url?: string }[];
  checkpoints: unknown[];
  calls: [tool_id: string, parameters: unknown][];
  /** What the memory holds now. */
  remembered: Map<string, unknown>;
}

export interface Fakes {
  /** The text of each document that the tool can read, by its ref. */
  library?: Record<string, string>;
  /** A function of the parameters for each tool that the tool can call. */
  tools?: Record<string, (parameters: never) => unknown>;
  /** What the memory starts with. */
  memory?: Record<string, unknown>;
}

/** Makes a context for a test, as in `fakeContext({ user_id: "u1" })`. */
export function fakeContext(fields?: Partial<ContextFields> & Fakes): FakeContext;
