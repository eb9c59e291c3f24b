// An agent of Vercel's AI SDK with every tool of a key: node ai_sdk_agent.mts MODEL QUESTION.
// It needs Node 22.18, and the packages `ai` and `@ai-sdk/openai`.

import { openai } from "@ai-sdk/openai";
import { generateText, type ModelMessage, stepCountIs } from "ai";
import { approvalId, getTools } from "toolbus/ai";

const settings = { model: openai(process.argv[2]), stopWhen: stepCountIs(20), ...(await getTools()) };
const messages: ModelMessage[] = [{ role: "user", content: process.argv[3] }];

for (;;) {
  const run = await generateText({ ...settings, messages });
  const waiting = run.content.filter((part) => part.type === "tool-approval-request");
  if (waiting.length === 0) {
    console.log(run.text);
    break;
  }
  // A service would store the messages here, and resume in any process. The resumed call waits for the approver.
  messages.push(...run.responseMessages);
  for (const request of waiting) console.error(`waiting for approval of ${approvalId(request)}`);
  messages.push({
    role: "tool",
    content: waiting.map((request) => ({
      type: "tool-approval-response",
      approvalId: request.approvalId,
      approved: true,
    })),
  });
}
