import { writeSync } from "node:fs";

export const CHANNEL = 3;
/** What the sandbox gave as stdout and as stdin. */
export const OUTPUT = 4;
export const INPUT = 5;

/**
 * @param {number} descriptor
 * @param {string | Uint8Array} data
 */
export function writeAll(descriptor, data) {
  const bytes = typeof data === "string" ? Buffer.from(data) : data;
  for (let written = 0; written < bytes.length; ) {
    written += writeSync(descriptor, bytes, written);
  }
}

/**
 * Writes the output and exits, whatever timers and connections the tool has left open.
 * @param {number} code
 * @param {string} output
 * @returns {Promise<never>}
 */
export async function finish(code, output) {
  // A pipe that was full may still hold the end of the log.
  await Promise.all([process.stdout, process.stderr].map((log) => new Promise((done) => log.write("", done))));
  writeAll(OUTPUT, output);
  process.exit(code);
}
