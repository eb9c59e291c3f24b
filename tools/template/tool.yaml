tool_id: "TOOL_ID"
description: Greets somebody by name.
# pure or read lets a call be retried and cached. Use write if the tool changes anything.
side_effects: pure
parameters_schema:
  type: object
  required: [name]
  properties:
    name: {type: string, description: Whom to greet.}
result_schema:
  type: object
  required: [greeting]
examples:
  - parameters: {name: world}
    result: {greeting: "Hello, world!"}
run:
  kind: process
  command: [python3, main.py]
