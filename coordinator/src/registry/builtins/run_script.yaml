tool_id: run_script
version: 1.0.0
description: |-
  Run a Python script that calls other tools. Use it to loop, chain or filter, so that only what you
  need comes back: the variable `result`, and what you print. Each script starts afresh.
  - tools.NAME(**parameters) or tools.call(tool_id, parameters) returns a tool's result, or raises
    ToolError, which has .code.
  - tools.gather([(tool_id, parameters), ...], return_exceptions=False) runs calls in parallel.
  - tools.search(text) lists tools. print(tools.describe(tool_id)) shows a tool's parameters and
    result: look before you guess at fields.
  It has numpy, pandas and matplotlib, and no network. Open figures and the files that you write come
  back as artifacts. It may wait for approvals and time.sleep. If it fails, the calls that it made
  are not undone, so leave those out when you run it again.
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
      description: The script's variable `result`, or null.
    output:
      type: string
      description: What the code printed.
durable: true
permissions:
  tools: ["*"]
run:
  kind: python
  handler: "toolbus_code.py:run_script"
  files:
    toolbus_code.py: |
      from toolbus_host.scripts.handlers import run_script
  packages: [python=3.12, numpy, pandas, matplotlib-base, openpyxl]
