// Receives webhooks, and signs callbacks, with the reference library of Standard Webhooks.
// Arguments: the port, and the secret.
import { createServer } from "node:http";
import process from "node:process";
import { text } from "node:stream/consumers";
import { Webhook } from "standardwebhooks";

const [port, secret] = process.argv.slice(2);
const webhook = new Webhook(secret);
const verified = [];

function signed(body, ageSeconds) {
  const seconds = Math.floor(Date.now() / 1000) - ageSeconds;
  const signature = webhook.sign("reply", new Date(seconds * 1000), body);
  return { "webhook-id": "reply", "webhook-timestamp": `${seconds}`, "webhook-signature": `v1,b2xk ${signature}` };
}

createServer(async (request, response) => {
  const answer = (status, value) => response.writeHead(status).end(JSON.stringify(value));
  const [, route, body, ageSeconds] = request.url.split("/");
  if (route === "verified") return answer(200, verified);
  if (route === "sign") return answer(200, signed(body, Number(ageSeconds)));
  try {
    verified.push(webhook.verify(await text(request), request.headers));
    answer(200, { received: true });
  } catch (error) {
    answer(401, error.message);
  }
}).listen(port, "127.0.0.1");
