// Reads from the AI SDK's messages where a call stands in its conversation.

/** @import { ModelMessage } from "ai" */

/** @typedef {{ toolCallId: string, toolName: string }} ToolCall */

/**
 * The SDK has no id for a conversation, so this is what the user has said, and how often the call's id has been used.
 * With the tool's name in the place, a search by call id finds no call of another tool.
 * @param {ToolCall} call
 * @param {ModelMessage[]} messages
 */
export function placeOf({ toolCallId, toolName }, messages) {
  const said = messages.filter(({ role }) => role === "user").map(textOf);
  const results = messages.flatMap(partsOf).filter((part) => part.type === "tool-result");
  return [said, results.filter((part) => part.toolCallId === toolCallId).length, toolName];
}

/**
 * Returns the pauses that the end of the conversation answers, each with the messages that came before its call.
 * @param {ModelMessage[]} messages
 */
export function latestDecisions(messages) {
  const responses = latestParts(messages).filter((part) => part.type === "tool-approval-response");
  return responses.flatMap(({ approvalId, approved }) =>
    messages.flatMap((message, index) => {
      const parts = partsOf(message);
      const request = parts
        .filter((part) => part.type === "tool-approval-request")
        .find((part) => part.approvalId === approvalId);
      const call = parts
        .filter((part) => part.type === "tool-call")
        .find((part) => part.toolCallId === request?.toolCallId);
      return request ? [{ request, call, approved, earlierMessages: messages.slice(0, index) }] : [];
    }),
  );
}

/**
 * Whether the call's result has been added since the model last spoke.
 * @param {ToolCall} call
 * @param {ModelMessage[]} messages
 */
export function isAnswered({ toolCallId }, messages) {
  return latestParts(messages).some((part) => part.type === "tool-result" && part.toolCallId === toolCallId);
}

/**
 * Returns what has been added since the model or the user last spoke.
 * @param {ModelMessage[]} messages
 */
function latestParts(messages) {
  return messages.slice(messages.findLastIndex(({ role }) => role !== "tool") + 1).flatMap(partsOf);
}

/**
 * @param {ModelMessage} message
 * @returns {Exclude<ModelMessage["content"], string>[number][]}
 */
function partsOf({ content }) {
  return typeof content === "string" ? [{ type: "text", text: content }] : content;
}

/** @param {ModelMessage} message */
function textOf(message) {
  return partsOf(message)
    .map((part) => (part.type === "text" ? part.text : ""))
    .join("");
}
