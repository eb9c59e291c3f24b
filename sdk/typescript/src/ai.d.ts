import type { ModelMessage, ToolApprovalStatus, ToolSet } from "ai";

import type { Client } from "./index.js";

export interface AdapterOptions {
  /** By default it is `new Client()`. */
  client?: Client;
  /** An id that tells apart two conversations in which the user has said exactly the same. */
  conversation?: string;
  /** Offers only `search_tools` and `call_tool`. Without it, they replace a list of over 128 tools. */
  search?: boolean;
  /** False waits for an approver inside the call, and does not pause the run. */
  pause?: boolean;
  /** Pauses the run before every call, so that its messages can be stored before the call acts. */
  checkpoint?: boolean;
  /** False only names each image, for a model that cannot see. */
  images?: boolean;
  /** How many seconds to wait for one call. */
  timeout?: number;
}

/** Settings for `generateText`, `streamText` or an agent. */
export interface ToolSettings {
  tools: ToolSet;
  /** Pauses the run at a call that needs approval, or with `checkpoint` at every call. */
  toolApproval: Record<
    string,
    (input: unknown, options: { toolCallId: string; messages: ModelMessage[] }) => Promise<ToolApprovalStatus>
  >;
  /** Cancels each call that the application has denied. It changes nothing about the step. */
  prepareStep: (options: { messages: ModelMessage[] }) => Promise<undefined>;
}

/** Lists the tools that a client's key may call, as in `generateText({ model, prompt, ...(await getTools()) })`. */
export function getTools(options?: AdapterOptions): Promise<ToolSettings>;

/** Returns the id that an approver decides on, if toolbus made this `tool-approval-request`. */
export function approvalId(request: { reason?: string }): string | undefined;
