// The official TypeScript client of either generation, driven as stock_client.py is: node stock_client.mjs legacy|auto.
import { createInterface } from "node:readline";

import * as newer from "@modelcontextprotocol/client";
import { Client as OlderClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as OlderTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const isLegacy = process.argv[2] === "legacy";
const about = { name: "test", version: "1" };
const client = isLegacy
  ? new OlderClient(about)
  : new newer.Client(about, { versionNegotiation: { mode: { pin: "2026-07-28" } } });
const Transport = isLegacy ? OlderTransport : newer.StreamableHTTPClientTransport;
const headers = { authorization: `Bearer ${process.env.TOOLBUS_KEY}` };
await client.connect(new Transport(new URL(`${process.env.TOOLBUS_URL}/mcp`), { requestInit: { headers } }));
// A client checks results against the schemas that it has listed.
await client.listTools();

function perform({ list, read, progress, ...call }) {
  if (list) return client.listTools();
  if (read) return client.readResource({ uri: read });
  const options = progress ? { onprogress: () => {} } : {};
  return isLegacy ? client.callTool(call, undefined, options) : client.callTool(call, options);
}

for await (const line of createInterface(process.stdin)) console.log(JSON.stringify(await perform(JSON.parse(line))));
await client.close();
