tool_id: workflow
version: 1.0.0
description: >-
  Runs several tools as the steps of one call. A step starts once the steps that it reads have ended. A string
  may hold JMESPath, as in "${steps.NAME.result.field}".
parameters_schema:
  type: object
  properties:
    steps:
      description: >-
        An object that maps each step's name to {tool_id, parameters, depends_on, when, for_each, on_error}. Only
        tool_id is required. With for_each, "${item}" is each item. on_error is fail or continue.
    result:
      description: What to return. Each step's result under its name when absent.
    parameters:
      description: What expressions read as "${parameters}".
run: {kind: builtin, name: workflow}
