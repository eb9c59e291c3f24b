// One call in a resident process, with what a call in its own process has: a log, an output folder and a context.

import { AsyncLocalStorage } from "node:async_hooks";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";

import { OUTPUT, writeAll } from "./descriptors.mjs";
import { createContext, parseAnswer } from "./loading.mjs";
import { encode, parseContext } from "./values.mjs";

/** @typedef {import("toolbus/context").Answer} Answer */

const LOG_TAIL_BYTES = 8192;
/** The first writes to a log are sent at once, so that a crash loses none. The rest are sent when the call ends. */
const PROMPT_LOG_WRITES = 200;
const PROCESS_OUT = String(process.env.TOOLBUS_OUT);
const CALL_FOLDERS = join(String(process.env.TMPDIR), ".toolbus-calls");
const STRAY_FILES =
  "files were written to an output folder that is not the running call's own, and are lost. " +
  "Read process.env.TOOLBUS_OUT inside the function, in each call";
/** @type {Answer} */
const CALL_IS_OVER = { ok: false, code: "E3405", error: "the call that this context belongs to has ended" };

/** @type {Map<number, Call>} */
export const running = new Map();
/** @type {AsyncLocalStorage<Call>} */
const ownCall = new AsyncLocalStorage();

/**
 * @param {string} kind
 * @param {number} number
 * @param {(string | Buffer)[]} parts
 */
export function sendFrame(kind, number, ...parts) {
  const bodies = parts.map((part) => (typeof part === "string" ? Buffer.from(part) : part));
  const header = [kind, number, ...bodies.map((body) => body.length)].join(" ");
  writeAll(OUTPUT, Buffer.concat([Buffer.from(`${header}\n`), ...bodies]));
}

export class Call {
  isOver = false;
  hasOverlapped = false;
  hasLostFiles = false;
  hasFolder = false;
  logWrites = 0;
  unsentLog = Buffer.alloc(0);
  /** @type {Promise<unknown>} The worker takes one request of a call at a time. */
  lastRequest = Promise.resolve();
  /** @type {((answer: Answer) => void) | undefined} */
  resolveAnswer;

  /**
   * @param {number} number
   * @param {string} fields The call's context as JSON.
   */
  constructor(number, fields) {
    this.number = number;
    this.fields = fields;
    this.folder = join(CALL_FOLDERS, `only-during-call-${number}`);
    this.context = createContext(parseContext(fields), (message) => {
      const answer = Promise.all([encode(message), this.lastRequest]).then(([line]) => this.ask(line));
      this.lastRequest = Promise.allSettled([answer, this.lastRequest]).then(() => {});
      return answer;
    });
  }

  /** @param {() => Promise<(number | string)[]>} work Gives the exit code and the output. */
  async run(work) {
    // What was written there while no call ran is not this call's.
    if (running.size === 0) removeStrayFiles();
    running.set(this.number, this);
    for (const call of running.size > 1 ? running.values() : []) call.hasOverlapped = true;
    const cpuBefore = process.cpuUsage();
    let [code, output] = await ownCall.run(this, work);
    // A function that does not await its last report has still made it.
    await this.lastRequest;
    this.collectFiles(code === 0);
    if (this.hasLostFiles && code === 0) [code, output] = [1, JSON.stringify({ message: STRAY_FILES })];
    this.isOver = true;
    running.delete(this.number);
    this.resolveAnswer?.(CALL_IS_OVER);
    const { user, system } = process.cpuUsage(cpuBefore);
    const summary = JSON.stringify([code, user + system, process.resourceUsage().maxRSS * 1024]);
    sendFrame("end", this.number, summary, String(output), this.unsentLog);
  }

  /** @param {boolean} isWanted */
  collectFiles(isWanted) {
    const folders = this.hasFolder ? [join(this.folder, "out")] : [];
    if (!this.hasOverlapped) folders.push(PROCESS_OUT);
    for (const folder of folders.filter(existsSync)) {
      for (const entry of readdirSync(folder, { recursive: true, withFileTypes: true })) {
        const path = join(entry.parentPath, entry.name);
        if (isWanted && entry.isFile()) sendFrame("file", this.number, relative(folder, path), readFileSync(path));
      }
      removeEntries(folder, readdirSync(folder));
    }
    if (this.hasFolder) rmSync(this.folder, { recursive: true, force: true });
    for (const call of removeStrayFiles() ? running.values() : []) call.hasLostFiles = true;
  }

  /**
   * Gives `out` or `context.json` in a folder that is made when the call first asks for either.
   * @param {string} name
   */
  path(name) {
    if (!this.hasFolder) {
      this.hasFolder = true;
      mkdirSync(join(this.folder, "out"), { recursive: true });
      writeFileSync(join(this.folder, "context.json"), this.fields);
    }
    return join(this.folder, name);
  }

  /** @param {Buffer} text */
  log(text) {
    this.unsentLog = Buffer.concat([this.unsentLog, text]).subarray(-LOG_TAIL_BYTES);
    if (++this.logWrites <= PROMPT_LOG_WRITES) {
      sendFrame("log", this.number, this.unsentLog);
      this.unsentLog = Buffer.alloc(0);
    }
  }

  /**
   * @param {string} line
   * @returns {Answer | Promise<Answer>}
   */
  ask(line) {
    if (this.isOver) return CALL_IS_OVER;
    sendFrame("ask", this.number, line);
    return new Promise((resolve) => (this.resolveAnswer = resolve));
  }

  /** @param {string} line */
  receiveAnswer(line) {
    this.resolveAnswer?.(parseAnswer(line));
  }
}

/** Empties the process's own output folder and those of ended calls. Says if there was anything in them. */
function removeStrayFiles() {
  const inUse = new Set(Array.from(running.values(), (call) => call.folder));
  const folders = existsSync(CALL_FOLDERS) ? readdirSync(CALL_FOLDERS) : [];
  const stale = folders.filter((name) => !inUse.has(join(CALL_FOLDERS, name)));
  const unowned = readdirSync(PROCESS_OUT);
  removeEntries(CALL_FOLDERS, stale);
  removeEntries(PROCESS_OUT, unowned);
  return stale.length + unowned.length > 0;
}

/**
 * @param {string} folder
 * @param {string[]} names
 */
function removeEntries(folder, names) {
  for (const name of names) rmSync(join(folder, name), { recursive: true, force: true });
}

function currentCall() {
  const call = ownCall.getStore();
  return call?.isOver ? undefined : call;
}

/** Call this before the tool is imported, since a logger keeps the stream that it finds. */
export function keepCallsApart() {
  for (const stream of [process.stdout, process.stderr]) {
    const writeToProcess = stream.write;
    /** @type {(data: string | Uint8Array, ...rest: unknown[]) => boolean} */
    stream.write = (data, ...rest) => {
      const call = currentCall();
      if (!call) return Reflect.apply(writeToProcess, stream, [data, ...rest]);
      call.log(Buffer.from(data));
      const done = rest.at(-1);
      if (typeof done === "function") process.nextTick(done);
      return true;
    };
  }
  const names = new Map([
    ["TOOLBUS_OUT", "out"],
    ["TOOLBUS_CONTEXT", "context.json"],
  ]);
  process.env = new Proxy(process.env, {
    get(environment, variable) {
      const name = names.get(String(variable));
      return (name && currentCall()?.path(name)) ?? Reflect.get(environment, variable);
    },
    set: (environment, variable, value) => Reflect.set(environment, variable, value),
  });
}
