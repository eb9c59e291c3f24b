// The client's types. A field has the same name as in the HTTP API.

export interface ClientOptions {
  /** By default it is TOOLBUS_URL, or else the address of the local `toolbus dev`. */
  url?: string;
  /** A key, a token, or a function that returns the current one. By default it is TOOLBUS_KEY, or else `dev`'s. */
  key?: string | (() => string | Promise<string>);
  agent_did?: string;
  user_id?: string;
  project_id?: string;
  session_id?: string;
}

/** The optional fields of a request. */
export interface CallOptions {
  /** The call's id. Without it, the client makes one. */
  id?: string;
  tool_version?: string;
  idempotency_key?: string;
  priority?: number;
  expires_in_seconds?: number;
  /** A time in RFC 3339, before which the call does not start. */
  run_at?: string;
  intent?: string;
  metadata?: unknown;
  tool_context?: unknown;
  resource_limits?: Record<string, unknown>;
  permissions?: Record<string, unknown>;
  document_context?: Record<string, unknown>;
  resume_from?: Record<string, unknown>;
}

/** Both of these end only the wait. The call goes on until it is cancelled. */
export interface WaitOptions {
  /** In seconds. It is an hour by default, and ends in a ToolError with the code E3115. */
  timeout?: number;
  signal?: AbortSignal;
}

/**
 * Calls tools over HTTP. Every call has an id, so a request is simply sent again after a lost connection, and its tool
 * still runs once.
 */
export class Client {
  constructor(options?: ClientOptions);
  /** Resolves to the tool's result, or rejects with a ToolError. */
  call<Result = unknown>(toolId: string, parameters?: unknown, options?: CallOptions & WaitOptions): Promise<Result>;
  /** Resolves once the call is recorded. Starting the same call with the same id again only finds it. */
  start(toolId: string, parameters?: unknown, options?: CallOptions): Promise<Call>;
  /** Returns a call that was started earlier, by any process. */
  get(id: string): Call;
  /** Lists the tools that the key may call. */
  tools(): Promise<ToolSummary[]>;
  /** Finds tools by what they do. */
  search(query: string, filters?: SearchFilters): Promise<ToolSummary[]>;
  /** Stores a file, given as its path or its content. Pass the artifact as a parameter, or give its `uri` to a model. */
  upload(
    source: string | Blob | Uint8Array,
    options?: { name?: string; media_type?: string },
  ): Promise<Artifact & { uri: string }>;
  /** Fetches a file by its reference, URI or id. */
  download(artifact: string | { $artifact: string }): Promise<Uint8Array>;
  /** Lists the calls that wait for approval, oldest first. */
  approvals(): Promise<Approval[]>;
  /** Lets a waiting call run. It takes another key than the one that made the call. */
  approve(id: string, reason?: string): Promise<Response>;
  reject(id: string, reason?: string): Promise<Response>;
  mintToken(claims?: TokenClaims): Promise<{ id: string; token: string; agent_did: string; expires_at: string }>;
  revokeToken(id: string): Promise<void>;
  /** Follows the events of all the calls that the key can see, from now on or after an event's `position`. */
  events(options?: { after?: string; signal?: AbortSignal }): AsyncGenerator<BusEvent>;
}

/** A call that has been started. It goes on whatever becomes of this object or this process. */
export interface Call {
  readonly id: string;
  /** Resolves to the tool's result, or rejects with a ToolError. */
  result<Result = unknown>(options?: WaitOptions): Promise<Result>;
  /** Waits for the whole response, with its files and flags. A failed call's has `error`. */
  response(options?: WaitOptions): Promise<Response>;
  status(): Promise<Status>;
  /** Resolves to the response so far, whose `status` shows if the call had already ended. */
  cancel(): Promise<Response>;
  /** Yields what has happened to the call, and then follows it to its end. */
  events(options?: WaitOptions): AsyncGenerator<CallEvent>;
}

export type Status =
  "pending" | "pending_approval" | "running" | "success" | "error" | "timeout" | "cancelled" | "permission_denied";

export interface Response {
  invocation_id: string;
  tool_id: string;
  tool_version: string | null;
  status: Status;
  result: unknown;
  error: { code: string; message: string; retryable: boolean; details?: Record<string, unknown> } | null;
  cached: boolean;
  attempts: number;
  artifacts: Artifact[];
  sources: { title: string | null; url: string | null }[];
  execution_metadata: Record<string, unknown>;
  steps?: Record<string, unknown>;
  metadata?: unknown;
}

/** The reference to a stored file. */
export interface Artifact {
  $artifact: string;
  name?: string;
  media_type: string;
  bytes: number;
  preview: string | null;
  expires_at: string;
}

export type CallEvent =
  | { type: "progress"; progress: number; message: string | null }
  | { type: "admitted" | "approval_required" | "approved" | "started" | "finished" }
  | { type: "retrying" | "worker_lost" | "handed_back" | "fell_back" };

/** A CloudEvent, or the notice `gap` that some events are no longer kept. */
export interface BusEvent {
  type: string;
  data?: { invocation_id: string; tool_id: string; status: Status; [field: string]: unknown };
  position?: string;
}

export interface ToolSummary {
  tool_id: string;
  version: string;
  description: string;
  parameters_schema: unknown;
  [field: string]: unknown;
}

export interface SearchFilters {
  limit?: number;
  category?: string;
  tags?: string[];
  side_effects?: string[];
}

export interface Approval {
  invocation_id: string;
  tool_id: string;
  parameters: unknown;
  reasons: string[];
  expires_at: string | null;
  [field: string]: unknown;
}

export interface TokenClaims {
  agent_did?: string;
  user_id?: string;
  project_id?: string;
  tools?: string[];
  limits?: Record<string, unknown>;
  permissions?: Record<string, unknown>;
  expires_in_seconds?: number;
}

/** A number with a fraction or an exponent that a double would change. A client reads and writes it with every digit. */
export class LongNumber {
  constructor(text: string);
  readonly text: string;
  toString(): string;
}
