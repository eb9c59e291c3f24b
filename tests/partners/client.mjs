// Lists and calls tools with both generations of the official TypeScript client, over HTTP and over stdio.
import console from "node:console";
import process from "node:process";
import { URL } from "node:url";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { Client as OlderClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport as OlderStdio } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport as OlderHttp } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const about = { name: "test", version: "1" };
const url = new URL(`${process.env.TOOLBUS_URL}/mcp`);
const http = { requestInit: { headers: { authorization: `Bearer ${process.env.TOOLBUS_KEY}` } } };
const stdio = { command: process.argv[2], args: ["mcp", "serve"], env: process.env };
const newest = { versionNegotiation: { mode: { pin: "2026-07-28" } } };

for (const [client, transport] of [
  [new OlderClient(about), new OlderHttp(url, http)],
  [new OlderClient(about), new OlderStdio(stdio)],
  [new Client(about, newest), new StreamableHTTPClientTransport(url, http)],
  [new Client(about, newest), new StdioClientTransport(stdio)],
]) {
  await client.connect(transport);
  const { tools } = await client.listTools();
  const { structuredContent } = await client.callTool({ name: "echo", arguments: { a: 1 } });
  const { isError } = await client.callTool({ name: "failing", arguments: {} });
  const version = client.getNegotiatedProtocolVersion?.() ?? "2025-11-25";
  console.log(JSON.stringify([version, tools.map((tool) => tool.name), structuredContent, isError]));
  await client.close();
}
