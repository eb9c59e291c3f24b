// Adds a key to each request on its way to a coordinator, for a client that cannot send one.
import { createServer, request } from "node:http";
import process from "node:process";

const [url, key] = process.argv[3].split(" ");
createServer((from, to) => {
  const headers = [...from.rawHeaders, "authorization", `Bearer ${key}`];
  const onward = request(url + from.url, { method: from.method, headers }, (answer) => {
    to.writeHead(answer.statusCode, answer.headers).flushHeaders();
    answer.pipe(to);
  });
  onward.on("error", () => to.destroy());
  to.on("close", () => onward.destroy());
  from.pipe(onward);
}).listen(process.argv[2], "127.0.0.1");
