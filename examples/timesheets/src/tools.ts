import { readFile } from "node:fs/promises";

import { fileParameter, tool, ToolError } from "toolbus";
import { z } from "zod";

import { centsFor, Role } from "./rates.js";

const Entry = z.object({ role: z.enum(Role), minutes: z.int().positive() });

export const price_work = tool({
  description: "Prices some work, in cents.",
  side_effects: "pure",
  resident: true,
  parameters: z.object({ entries: z.array(Entry).min(1) }),
  result: z.object({ cents: z.int() }),
  examples: [{ parameters: { entries: [{ role: "engineer", minutes: 90 }] }, result: { cents: 16500 } }],
  run: async ({ entries }) => {
    console.log(`pricing ${entries.length} entries`);
    return { cents: entries.reduce((sum, { role, minutes }) => sum + centsFor(role, minutes), 0) };
  },
});

export const write_invoice = tool({
  description: "Turns a timesheet into an invoice, as a CSV file.",
  side_effects: "pure",
  parameters: z.object({
    timesheet: z.string().meta(fileParameter).describe("A JSON list of entries, each with `role` and `minutes`."),
  }),
  examples: [{ parameters: { timesheet: "timesheet.json" }, result: { name: "invoice.csv" } }],
  run: async ({ timesheet }, context) => {
    const entries = parseTimesheet(new TextDecoder().decode(await readFile(timesheet)));
    await context.progress(50, `read ${entries.length} entries`);
    const lines = entries.map(({ role, minutes }) => `${role},${minutes},${centsFor(role, minutes)}\n`);
    return new File(["role,minutes,cents\n", ...lines], "invoice.csv");
  },
});

function parseTimesheet(text: string): z.infer<typeof Entry>[] {
  try {
    return z.array(Entry).parse(JSON.parse(text));
  } catch (error) {
    const cause = error instanceof z.ZodError ? z.prettifyError(error) : "It is not JSON in UTF-8.";
    throw new ToolError(`The timesheet must be a list of entries. ${cause}`);
  }
}
