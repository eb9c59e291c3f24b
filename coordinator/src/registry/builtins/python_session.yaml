tool_id: python_session
version: 1.0.0
description: |-
  Run Python as in a notebook: variables, imports and files last from call to call, even after an
  error. Use it to explore data step by step. You get the last expression, and what you print.
  - tools.NAME(**parameters) or tools.call(tool_id, parameters) returns a tool's result, or raises
    ToolError, which has .code.
  - tools.gather([(tool_id, parameters), ...], return_exceptions=False) runs calls in parallel.
  - tools.search(text) lists tools. tools.describe(tool_id) shows a tool's parameters and result.
  It has numpy, pandas and matplotlib, and no network. Open figures and new or changed files come back
  as artifacts. Error E3114 means that the session was lost and your code did not run: define your
  variables again. For long waits, or changes that must survive a crash, use run_script.
parameters_schema:
  type: object
  required: [code]
  additionalProperties: false
  properties:
    code:
      type: string
      description: The Python code to run.
    files:
      type: array
      maxItems: 32
      items: {type: string, format: toolbus-artifact}
      description: >-
        Files to copy into the working folder. The code's variable `files` lists their names in this
        order, as in pd.read_csv(files[0]).
result_schema:
  type: object
  required: [result, output]
  properties:
    result:
      description: The last expression, or its repr if it has no JSON form.
    output:
      type: string
      description: What the code printed.
side_effects: stateful
limits: {timeout_seconds: 300}
permissions:
  tools: ["*"]
run:
  kind: python
  handler: "toolbus_code.py:python_session"
  resident: true
  stateful: true
  files:
    toolbus_code.py: |
      from toolbus_host.scripts.handlers import python_session
  packages: [python=3.12, numpy, pandas, matplotlib-base, openpyxl]
