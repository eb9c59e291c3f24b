tool_id: fail
version: 1.0.0
tool_name: Fail
description: Fail on purpose, with a message and an exit code. Use it to try error handling.
category: testing
tags: [error]
examples:
  - intent: see what a tool's failure looks like
    parameters: {message: out of paper}
    error: E3108
parameters_schema:
  type: object
  additionalProperties: false
  properties:
    message: {type: string, description: Written to stderr.}
    exit_code:
      type: integer
      minimum: 1
      maximum: 255
      description: 1 when left out. 64 means that the caller's input is wrong.
side_effects: pure
run:
  kind: process
  command: [python3, main.py]
