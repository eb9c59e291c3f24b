// A Restate service whose handler posts its parameters to a URL, as a durable step.

import http from "node:http";
import { json } from "node:stream/consumers";
import process from "node:process";
import * as restate from "@restatedev/restate-sdk";

const [url, port] = process.argv.slice(2);
const agent = new http.Agent({ keepAlive: true });
const headers = { "content-type": "application/json" };

/**
 * @param {unknown} parameters
 * @returns {Promise<unknown>}
 */
function post(parameters) {
  return new Promise((resolve, reject) => {
    const request = http.request(url, { method: "POST", agent, headers }, (response) => resolve(json(response)));
    request.on("error", reject).end(JSON.stringify(parameters));
  });
}

const bench = restate.service({
  name: "bench",
  handlers: {
    post: (/** @type {restate.Context} */ ctx, /** @type {unknown} */ parameters) =>
      ctx.run("post", () => post(parameters)),
  },
});

restate.serve({ services: [bench], port: Number(port) });
