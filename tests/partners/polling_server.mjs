// A server on the official SDK that closes each call's stream before it answers, so that its client must poll.
import { createServer } from "node:http";
import { setTimeout } from "node:timers/promises";

import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";

const transports = new Map();
let runs = 0;

function createEventStore() {
  const events = [];
  return {
    storeEvent: async (stream, message) => String(events.push({ stream, message }) - 1),
    async replayEventsAfter(id, { send }) {
      const { stream } = events[id];
      for (let next = Number(id) + 1; next < events.length; next++) {
        if (events[next].stream === stream) await send(String(next), events[next].message);
      }
      return stream;
    },
  };
}

async function openSession() {
  const server = new McpServer({ name: "polling", version: "1" });
  server.registerTool("slow", { description: "Answers on a later connection." }, async ({ closeSSEStream }) => {
    runs += 1;
    await setTimeout(100);
    closeSSEStream();
    await setTimeout(500);
    return { content: [{ type: "text", text: `run ${runs}` }] };
  });
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: () => crypto.randomUUID(),
    onsessioninitialized: (id) => transports.set(id, transport),
    eventStore: createEventStore(),
    retryInterval: 200,
  });
  await server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const transport = transports.get(request.headers["mcp-session-id"]) ?? (await openSession());
  await transport.handleRequest(request, response);
}).listen(process.argv[2], "127.0.0.1");
