// Drives the console in Chromium: `console.mjs empty|full SETTINGS`. It fails on any error, and on any outside request.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { readFileSync } from "node:fs";
import process from "node:process";
import { chromium } from "playwright-core";

const part = process.argv[2];
const { url, link, key, viewer, agent, markup, pictures } = JSON.parse(process.argv[3]);
const executablePath = execSync("command -v chromium || command -v chromium-browser").toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const troubles = [];

async function open(address, context) {
  context ??= await browser.newContext({ viewport: { width: 1360, height: 860 } });
  const page = await context.newPage();
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => troubles.push(error.stack));
  page.on("console", (line) => line.type() === "error" && !line.text().includes("Failed to load resource") && troubles.push(line.text()));
  page.on("request", (request) => request.url().replace(/^blob:/, "").startsWith(url) || troubles.push(request.url()));
  await page.goto(address);
  return page;
}

let page = await open(link);
const sees = (text) => page.getByText(text).first().waitFor();
const button = (name) => page.getByRole("button", { name, exact: true });
const picture = (name) => page.screenshot({ path: `${pictures}/${part}-${name}.png`, fullPage: true });

async function visit(path, ...texts) {
  await page.goto(`${url}/#/${path}`);
  for (const text of texts) await sees(text);
  assert.equal(await page.locator("main img, main script").count(), 0);
  assert.notEqual(await page.title(), "taken");
  await picture(path.replace(/\W+/g, "-"));
}

async function confirm(name) {
  await button(name).first().click();
  await page.getByRole("dialog").getByRole("button", { name }).click();
}

async function signIn(secret) {
  await page.getByLabel("Key").fill(secret);
  await page.keyboard.press("Enter");
}

async function empty() {
  await sees("Live");
  assert.ok(!page.url().includes("ticket"));
  await visit("overview", "No call has finished", "No worker is running");
  await visit("executions", "No calls yet");
  await visit("executions/absent", "E3150");
  await visit("tools", "Returns its parameters unchanged.");
  await visit("tools/echo", "No calls in 30 days");
  await visit("approvals", "Nothing waits for approval");
  await visit("breakers", "Every breaker is closed");
  await visit("dead", "The dead queue is empty");
  await visit("projects", "No projects yet");
  await visit("usage", "Recent calls suggest no change");
  await visit("audit?action=call", "No entry matches");

  page = await open(link);
  await sees("this link has been used");
  await picture("sign-in");
  await signIn("wrong");
  await sees("E3201");
  await signIn(agent);
  await sees("No calls yet");
  assert.deepEqual(await page.locator("nav a").allTextContents(), ["Executions", "Catalogue"]);
  await visit("dead", "It needs the operator's key");
  await button("Sign out").click();
  await sees("Paste a key");
}

async function full() {
  await sees("Live");
  await visit("overview", "waiting for approval", "1 of 16");
  await visit("executions?search=E3108", "failed");
  await visit("executions/failed", "failed after 2 attempts", "the ledger is away", "retrying");
  await visit("executions/flow", "each ×2");
  await page.locator("svg a", { hasText: "price" }).click();
  await sees("Part of");
  await visit("projects", "600 in 60 s");
  await visit("projects/billing", "Allowed tools");
  await visit("usage", "agent:support");
  await visit("audit", "tool.register");
  await button("Verify the trail").click();
  await sees("entries are whole");

  await visit("tools", markup);
  await visit("tools/marked", markup);
  await visit(`executions/${encodeURIComponent("<b>/id")}`, "page.html", markup);
  const [download] = await Promise.all([page.waitForEvent("download"), button("Save").click()]);
  assert.equal(readFileSync(await download.path(), "utf8"), markup);
  await visit("dead", "E3405", markup);
  assert.ok(!(await page.content()).includes(key));
  await confirm("Drop");
  await sees("The dead queue is empty");

  await visit("tools", "Catalogue");
  await page.keyboard.press("/");
  await page.keyboard.type("price of a refund\n");
  await page.getByRole("columnheader", { name: "Score" }).waitFor();
  await page.locator("tbody a").first().press("Enter");
  await page.getByLabel("amount").fill("18446744073709551615");
  await page.getByLabel("reason").selectOption({ label: "late" });
  await page.getByLabel("urgent").selectOption("true");
  await button("Run").click();
  await sees('"amount": 18446744073709551615');
  await sees("Required by");
  await picture("tool");

  const reader = await open(`${url}/#/executions/asks`);
  await reader.getByLabel("Key").fill(viewer);
  await reader.keyboard.press("Enter");
  await reader.getByText("It waits for approval").waitFor();
  assert.equal(await reader.locator("main button").count(), 0);
  await visit("approvals", '"amount": 1200');
  await confirm("Approve");
  await sees("Nothing waits for approval");
  await reader.getByText("It succeeded").waitFor();

  await visit("breakers", "flaky 1.0.0");
  await button("Close now").click();
  await sees("Every breaker is closed");
  await visit("executions/runs", "It is running");
  await button("Cancel").click();
  await button("Cancel the call").click();
  await sees("E3110");
  await visit("executions/q1", "It succeeded");
  await confirm("Run again");
  await sees("answered from the cache");

  // A new tab is signed in by this one.
  await visit("executions", "agent:support");
  page = await open(`${url}/#/executions?search=live`, page.context());
  await sees("No call matches");
  await sees("Live");
  await globalThis.fetch(`${url}/v1/executions`, { method: "POST", headers: { authorization: `Bearer ${key}` }, body: '{"invocation_id": "live-1", "tool_id": "echo"}' });
  await sees("live-1");

  await page.getByLabel("Switch between light and dark").click();
  await visit("overview?minutes=5", "Calls a second");
  assert.equal(await page.locator("body").evaluate((body) => globalThis.getComputedStyle(body).backgroundColor), "rgb(13, 15, 20)");
  await page.setViewportSize({ width: 420, height: 800 });
  await visit("executions/flow?narrow", "Timeline");
  assert.equal(await page.locator("html").evaluate((root) => root.scrollWidth), 420);
}

try {
  await { empty, full }[part]();
  assert.deepEqual(troubles, []);
} catch (error) {
  await picture("failure");
  throw new Error(`at ${page.url()}, with ${JSON.stringify(troubles)}`, { cause: error });
} finally {
  await browser.close();
}
