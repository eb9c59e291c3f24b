// Checks the TypeScript client against a running stack: node sdk_checks.mjs CHECK. A failed check throws.
import assert from "node:assert/strict";
import { mock } from "node:test";

import { Client, LongNumber, ToolError } from "toolbus";

const client = new Client();
const text = (bytes) => new TextDecoder().decode(bytes);

async function values_and_errors() {
  const numbers = {
    id: 2n ** 70n + 1n,
    price: new LongNumber("0.1234567890123456789012"),
    huge: new LongNumber("1e400"),
  };
  const plain = { half: 0.5, quoted: 'a "12345678901234567890" \\', tiny: 1e-200 };
  const echoed = await client.call("echo", { ...numbers, ...plain, day: new Date(0), set: new Set([1]) });
  assert.deepEqual(echoed, { ...numbers, ...plain, day: "1970-01-01T00:00:00.000Z", set: [1] });
  const large = { text: "x\n".repeat(2_000_000), id: 2n ** 70n };
  assert.deepEqual(await client.call("echo", large), large);
  await assert.rejects(client.call("echo", { a: NaN }), /no form/);
  await assert.rejects(client.call("echo", { a: Buffer.from("a") }), /upload it/);

  const refused = await client.call("search_tools", { query: 1 }, { id: "a/b c!" }).catch((error) => error);
  assert(refused instanceof ToolError);
  assert.deepEqual([refused.code, refused.retryable, refused.invocation_id], ["E3401", false, "a/b c!"]);
  assert.equal(refused.details.errors[0].pointer, "/query");
  await assert.rejects(client.get("a/b c!").result(), { code: "E3401" });
  await assert.rejects(client.start("ecko"), { code: "E3001" });
  await assert.rejects(new Client({ key: "wrong" }).call("echo"), { code: "E3201" });
  const warn = mock.method(console, "warn", () => {});
  assert.deepEqual(await client.call("masked", { to: "zoe@example.com" }), { to: "[email]" });
  assert.match(warn.mock.calls[0].arguments[0], /masked/);

  let seed = 1;
  const draw = (below) => (seed = (seed * 48271) % 2147483647) % below;
  const digits = () => `${1 + draw(9)}${Array.from({ length: draw(25) }, () => draw(10)).join("")}`;
  const written = Array.from({ length: 1000 }, () => (draw(2) ? `-${digits()}` : `${digits()}.${digits()}1`));
  const { list } = await client.call("echo", { list: written.map((each) => new LongNumber(each)) });
  assert.deepEqual(list.map(String), written);
}

async function later_files_and_approvals() {
  const call = await client.start("reporting", { n: 1 }, { id: "june" });
  await assert.rejects(call.result({ timeout: 0.05 }), { code: "E3115", invocation_id: "june", retryable: false });
  await assert.rejects(call.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  const seen = [];
  for await (const event of new Client().get("june").events()) {
    seen.push(event.type);
    if (event.type !== "progress") continue;
    assert.deepEqual([event.progress, event.message, await call.status()], [40, "busy", "running"]);
    await call.cancel();
  }
  assert.deepEqual(seen, ["admitted", "started", "progress", "finished"]);
  await assert.rejects(call.result(), { code: "E3110" });

  const notes = await client.upload(new TextEncoder().encode("quiet"), { name: "notes.txt" });
  for (const file of [notes, notes.uri]) {
    const { result, artifacts } = await (await client.start("shout", { file })).response();
    assert.deepEqual([result, text(await client.download(artifacts[0]))], ["txt", "QUIET"]);
  }
  const own = await client.upload(import.meta.filename);
  assert.match(text(await client.download(own.uri)), /^\/\/ Checks the TypeScript/);
  assert.equal((await client.search("shout"))[0].tool_id, "shout");

  const { id, token } = await client.mintToken({ agent_did: "clerk", tools: ["refund"] });
  const clerk = new Client({ key: async () => token });
  const [approved, rejected] = [await clerk.start("refund", { n: 1 }), await clerk.start("refund", { n: 2 })];
  const approver = new Client({ key: process.env.APPROVER_KEY });
  assert.deepEqual(
    (await approver.approvals()).map((each) => each.invocation_id),
    [approved.id, rejected.id],
  );
  await approver.approve(approved.id);
  await approver.reject(rejected.id, "too much");
  assert.deepEqual(await approved.result(), { n: 1 });
  await assert.rejects(rejected.result(), /too much/);
  await client.revokeToken(id);
  await assert.rejects(clerk.tools(), { code: "E3201" });

  // The stream begins at some time after this, so calls are made until it shows one.
  const events = client.events();
  let first;
  events.next().then(({ value }) => (first = value));
  while (!first) await client.call("echo");
  await events.return();
  await client.call("echo", {}, { id: "after the first" });
  for await (const event of client.events({ after: first.position })) {
    if (event.data.invocation_id === "after the first") return;
  }
  assert.fail("the events ended");
}

async function through_a_fault() {
  console.log(JSON.stringify([await client.call("gated", { by: "TypeScript" })]));
}

await { values_and_errors, later_files_and_approvals, through_a_fault }[process.argv[2]]();
