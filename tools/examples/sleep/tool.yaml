tool_id: sleep
version: 1.0.0
tool_name: Sleep
description: Wait for a number of seconds. Use it to try timeouts and cancellation; a run is stopped after 30 seconds.
category: testing
tags: [wait, delay]
examples:
  - intent: wait half a second
    parameters: {seconds: 0.5}
parameters_schema:
  type: object
  required: [seconds]
  additionalProperties: false
  properties:
    seconds: {type: number, minimum: 0, maximum: 86400, description: How long to wait.}
result_schema:
  type: object
  required: [slept_seconds]
  properties:
    slept_seconds: {type: number}
side_effects: pure
run:
  kind: process
  command: [python3, main.py]
