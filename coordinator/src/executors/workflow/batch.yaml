tool_id: batch
version: 1.0.0
description: Makes many independent calls at once, and returns the response of each, in order, as items.
parameters_schema:
  type: object
  properties:
    calls:
      type: array
      items:
        type: object
        description: One call, as {tool_id, parameters}.
run: {kind: builtin, name: batch}
