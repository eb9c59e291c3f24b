// Checks how the AI SDK's adapter meets denials in a reply of two calls: node adapter_checks.mjs FUNCTION, where
// FUNCTION is `generateText` or `streamText`. A failed check throws.
import assert from "node:assert/strict";

import { generateText, simulateStreamingMiddleware, stepCountIs, streamText, wrapLanguageModel } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { Client } from "toolbus";
import { approvalId, getTools } from "toolbus/ai";

const client = new Client();
const approver = new Client({ key: process.env.APPROVER_KEY });
const refund = () => ({ type: "tool-call", toolCallId: crypto.randomUUID(), toolName: "refund", input: "{}" });

const offline = new MockLanguageModelV4({
  doGenerate: async ({ prompt }) => ({
    content: prompt.length === 1 ? [refund(), refund()] : [{ type: "text", text: "done" }],
    finishReason: { unified: prompt.length === 1 ? "tool-calls" : "stop" },
    usage: { inputTokens: {}, outputTokens: {} },
    warnings: [],
  }),
});
const model = wrapLanguageModel({ model: offline, middleware: simulateStreamingMiddleware() });
const settings = { model, stopWhen: stepCountIs(5), ...(await getTools()) };

async function generate(messages) {
  if (process.argv[2] === "generateText") return generateText({ ...settings, messages });
  const run = streamText({ ...settings, messages, onError: () => {} });
  for await (const part of run.fullStream) if (part.type === "error") throw part.error;
  return { content: await run.content, responseMessages: await run.responseMessages };
}

async function pause() {
  const prompt = { role: "user", content: "Go." };
  const run = await generate([prompt]);
  const requests = run.content.filter((part) => part.type === "tool-approval-request");
  function resume(...decisions) {
    const content = requests.map((request, index) => ({
      type: "tool-approval-response",
      approvalId: request.approvalId,
      approved: decisions[index],
    }));
    return generate([prompt, ...run.responseMessages, { role: "tool", content }]);
  }
  return { ids: requests.map(approvalId), resume };
}

// The first call is cancelled while the second still waits for its approver.
let { ids, resume } = await pause();
const resumed = resume(false, true);
await assert.rejects(client.get(ids[0]).result({ timeout: 60 }), /cancelled/);
await approver.approve(ids[1]);
await resumed;

({ ids, resume } = await pause());
await approver.approve(ids[0]);
await client.get(ids[0]).result();
await assert.rejects(resume(false, false), /E3151/);
assert.deepEqual(await approver.approvals(), []);
