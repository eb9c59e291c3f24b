// An agent of Vercel's AI SDK that follows a script, as described in agent_script.py. It saves its messages when it
// pauses.
import assert from "node:assert";
import { existsSync, readFileSync, writeFileSync } from "node:fs";

import { generateText, stepCountIs } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { Client } from "toolbus";
import { approvalId, getTools } from "toolbus/ai";

const job = JSON.parse(process.argv[2]);
const state = `${job.state}/state`;
const report = (fields) => writeFileSync(1, `${JSON.stringify(fields)}\n`);

function describe({ output }) {
  const parts = output.type === "content" ? output.value : [{ text: output.value ?? "denied" }];
  return {
    text: parts.flatMap((part) => part.text ?? []).join("\n"),
    images: parts.filter((part) => part.type === "file").map((part) => part.data.data),
    is_error: !["text", "content"].includes(output.type),
  };
}

function nextPart({ prompt, tools }) {
  const results = prompt.flatMap((message) => message.content).filter((part) => part.type === "tool-result");
  const marker = `${job.state}/died after ${results.length}`;
  if (job.steps[results.length - 1]?.[2] === "die" && !existsSync(marker)) {
    writeFileSync(marker, "");
    process.kill(process.pid, "SIGKILL");
  }
  if (results.length > 0) report({ step: results.length - 1, ...describe(results.at(-1)) });
  if (results.length === job.steps.length) return { type: "text", text: "done" };
  const [toolName, input] = job.steps[results.length];
  assert(tools.some((tool) => tool.name === toolName));
  const [upload] = /toolbus:\S+/.exec(prompt[0].content[0].text);
  const toolCallId = job.new_ids ? crypto.randomUUID() : "call_0";
  return { type: "tool-call", toolCallId, toolName, input: input.replace("UPLOAD", upload) };
}

const model = new MockLanguageModelV4({
  doGenerate: async (request) => {
    const part = nextPart(request);
    const finishReason = { unified: part.type === "text" ? "stop" : "tool-calls" };
    return { content: [part], finishReason, usage: { inputTokens: {}, outputTokens: {} }, warnings: [] };
  },
});

let messages;
if (existsSync(state)) {
  messages = JSON.parse(readFileSync(state, "utf8"));
  if (job.rebuilds_history) messages[0].content = `In short: ${messages[0].content}`;
  if (job.drops_earlier_calls) messages = [messages[0], messages.at(-1)];
  const { approvalId: id } = messages.at(-1).content.at(-1);
  messages.push({ role: "tool", content: [{ type: "tool-approval-response", approvalId: id, approved: !job.deny }] });
} else {
  const sheet = await new Client().upload(new File(["sku,quantity\nPOT-1,3\n"], "sales.csv"));
  messages = [{ role: "user", content: `${job.prompt} ${sheet.uri}` }];
}

const settings = await getTools(job.options);
for (const name of job.pauses_before ?? []) settings.toolApproval[name] = "user-approval";
const run = await generateText({ model, messages, stopWhen: stepCountIs(20), ...settings });

const request = run.content.find((part) => part.type === "tool-approval-request");
if (request) writeFileSync(state, JSON.stringify([...messages, ...run.responseMessages]));
report(request ? { paused: approvalId(request) ?? "" } : { final: run.text });
