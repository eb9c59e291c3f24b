export * from "./client_types.js";

/** The part of the Standard Schema interface that toolbus uses. zod, Valibot and ArkType implement it. */
export interface Schema<Input = unknown, Output = Input> {
  readonly "~standard": {
    readonly vendor: string;
    readonly types?: { readonly input: Input; readonly output: Output } | undefined;
    readonly validate: (value: unknown) => Validation<Output> | Promise<Validation<Output>>;
  };
}

export type Validation<Output> =
  | { readonly value: Output; readonly issues?: undefined }
  | { readonly issues: readonly Issue[] };

export interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

export interface Document {
  ref: string;
  text: string;
  sha256: string;
}

/** What a tool knows of its call. */
export interface ContextFields {
  invocation_id: string;
  tool_id: string;
  tool_version: string | null;
  attempt: number;
  /** When the call times out, in RFC 3339. */
  deadline: string;
  tenant_id: string;
  agent_did: string | null;
  session_id: string | null;
  project_id: string | null;
  /** The user, if the caller's key or token vouches for them. */
  user_id: string | null;
  /** The user that the request named, verified or not. */
  claimed_user_id: string | null;
  tool_context: unknown;
  fencing_token: number | null;
  traceparent: string | null;
  /** The state that an earlier attempt saved. */
  checkpoint: unknown;
  documents: Document[];
}

/** The second argument of `run`. A method that the worker refuses rejects with a {@link ContextError}. */
export interface Context extends ContextFields {
  /** Saves a checkpoint, and resolves once it is durable. */
  save(state: unknown, options?: { name?: string; expires_in_seconds?: number }): Promise<void>;
  /** Reports progress, from 0 to 100. */
  progress(percent: number, message?: string): Promise<void>;
  /** Adds an entry to the response's `sources`. */
  source(source: { title?: string; url?: string }): Promise<void>;
  /** Fetches documents by their refs, by a query, or both. */
  read(wanted: { refs?: string[]; query?: string }): Promise<Document[]>;
  /**
   * Calls a tool that `permissions.tools` allows. It resolves to the result, or rejects with a {@link ToolError}.
   * Calls that start in the same tick, as with `Promise.all`, run in parallel and settle together.
   */
  call<Result = unknown>(tool_id: string, parameters?: object, options?: { version?: string }): Promise<Result>;
  /**
   * Runs calls in parallel, waits for all, and resolves to their results in order. It rejects with the first failed
   * call's error, unless `return_exceptions` puts each error in its result's place.
   */
  gather(
    calls: Iterable<readonly [tool_id: string, parameters?: object]>,
    options?: { return_exceptions?: boolean },
  ): Promise<unknown[]>;
  memory: Memory;
}

/** JSON values by key, which belong to one owner and `session_id`. The tool needs `permissions.memory`. */
export interface Memory {
  /** Resolves to the key's value, or to `fallback` if it has none. */
  get<Value = unknown>(key: string): Promise<Value | undefined>;
  get<Value>(key: string, fallback: Value): Promise<Value>;
  set(key: string, value: unknown, options?: { expires_in_seconds?: number }): Promise<void>;
  delete(key: string): Promise<void>;
}

export interface ToolDefinition<Parameters, Result> {
  description: string;
  /** The tool's name. By default it is the name of the export. */
  name?: string;
  /** Checks and converts the parameters. Without it, the tool takes none. */
  parameters?: Schema<unknown, Parameters>;
  /** Checks and converts what `run` returns. */
  result?: Schema;
  run: (parameters: Parameters, context: Context) => Result;
  /** Keeps the tool's process between calls. */
  resident?: boolean;
  /** The tool's environment variables. */
  env?: Record<string, string>;
  /** Any other field of the tool's manifest, such as `side_effects` or `permissions`. */
  [field: string]: unknown;
}

/** A tool is its `run` function, so a test or another tool can call it. */
export type Tool<Parameters, Result> = (parameters: Parameters, context?: Context) => Result;

/** Declares a tool. `toolbus tool add` registers it if a file of the project exports it. */
export function tool<Parameters, Result>(definition: ToolDefinition<Parameters, Result>): Tool<Parameters, Result>;

/** Marks a string parameter as a file, as in `z.string().meta(fileParameter)`. The tool gets the file's path. */
export const fileParameter: { readonly format: "toolbus-artifact" };

/**
 * A client or `context.call` throws this when a call fails or a request is refused.
 *
 * In a tool, throw it with a message when the caller has made a mistake. The caller gets the message, and nothing else.
 * The call is not retried, and the circuit breaker does not count it.
 */
export class ToolError extends Error {
  /** An error code, such as E3401. */
  code: string;
  /** Whether the call did nothing, and may be made again under a new id. */
  retryable: boolean;
  details: Record<string, unknown>;
  invocation_id: string | undefined;
  /** The tool that failed, if another tool has called it through its context. */
  tool_id: string | undefined;
}

/** The worker has refused what a tool asked of its context. */
export class ContextError extends Error {
  constructor(code: string, message: string);
  /** An error code, such as E3405. */
  readonly code: string;
}
