tool_id: csv_parser
version: 1.0.0
tool_name: CSV Parser
description: >-
  Parse CSV text into rows, each an object of strings keyed by the header. Detects commas, semicolons, tabs and pipes,
  and passes over empty rows and a title above the header. A blank or missing header cell is named column_N, and a
  repeated one NAME_2.
category: data_access
tags: [csv, tsv, spreadsheet, table]
examples:
  - intent: turn this sheet into JSON
    parameters: {text: "name,age\nAda,36"}
  - intent: read tab-separated values that have no header
    parameters: {text: "Ada\t36", delimiter: tab, header_row: 0}
parameters_schema:
  type: object
  required: [text]
  additionalProperties: false
  properties:
    text:
      type: string
      description: The CSV itself, not a path or a URL.
    delimiter:
      type: string
      description: One character, or "tab". Detected when left out.
    header_row:
      type: integer
      minimum: 0
      maximum: 1000000
      description: >-
        The header's row as a spreadsheet numbers it, from 1 and counting empty rows, or 0 if there is no header.
        Detected when left out.
result_schema:
  type: object
  required: [rows]
  properties:
    rows:
      type: array
      items: {type: object, additionalProperties: {type: string}}
    above_header:
      type: array
      description: The cells of the rows that stood above the header. Present only if there were any.
      items: {type: array, items: {type: string}}
side_effects: pure
run:
  kind: process
  command: [python3, main.py]
