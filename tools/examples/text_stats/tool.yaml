tool_id: text_stats
version: 1.0.0
tool_name: Text Statistics
description: Count the characters, words and lines of a text.
category: computation
tags: [text, count, words]
examples:
  - intent: how many words are in this paragraph
    parameters: {text: The quick brown fox}
parameters_schema:
  type: object
  required: [text]
  additionalProperties: false
  properties:
    text: {type: string, description: The text to measure.}
result_schema:
  type: object
  required: [characters, words, lines]
  properties:
    characters: {type: integer, description: Unicode code points.}
    words: {type: integer, description: Runs of characters between white space.}
    lines: {type: integer}
side_effects: pure
cache: {ttl_seconds: 300}
run:
  kind: process
  command: [python3, main.py]
