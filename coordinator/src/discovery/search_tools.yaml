tool_id: search_tools
version: 1.1.0
description: Searches the catalogue of tools by what they do, and returns the best matches with their parameter schemas.
side_effects: read
parameters_schema:
  type: object
  required: [query]
  additionalProperties: false
  properties:
    query: {type: string, minLength: 1, description: "What you want done, in plain words, or a tool's name."}
    limit: {type: integer, minimum: 1, maximum: 100, description: How many tools. 5 when absent.}
    category: {type: string}
    tags: {type: array, items: {type: string}, description: A tool must have each.}
    side_effects:
      type: array
      items: {enum: [pure, read, write, external, stateful]}
      description: A tool must have one of them.
    describe: {type: boolean, description: "The query is a tool's name: return that tool alone, with its result's schema."}
run: {kind: builtin, name: search_tools}
