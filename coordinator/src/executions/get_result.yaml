tool_id: get_result
version: 1.0.0
description: Gives the outcome of an earlier call that was still waiting, for example for approval. It never runs a tool again.
side_effects: read
parameters_schema:
  type: object
  required: [invocation_id]
  additionalProperties: false
  properties:
    invocation_id: {type: string, minLength: 1, maxLength: 128, description: The id of the earlier call.}
run: {kind: builtin, name: get_result}
