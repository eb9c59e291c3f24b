// Starts the host of a `node` tool. The arguments are the module of this folder to run, and its settings as JSON.
//
// Node cannot move a descriptor, so a shell has done that: stdout is the log, and the worker's pipes are elsewhere.

const [mode, settings] = process.argv.splice(2);
const { main } = await import(`./${mode}.mjs`);
await main(JSON.parse(settings));
