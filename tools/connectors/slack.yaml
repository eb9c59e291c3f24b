base_url: https://slack.com/api
oauth_url: https://slack.com
oauth:
  authorize_url: /oauth/v2/authorize
  token_url: /api/oauth.v2.access
  scope: chat:write,reactions:write,channels:read,channels:history,users:read,users:read.email

every_tool:
  category: slack
  side_effects: external
  retry: {max_retries: 2}
  run:
    kind: http
    headers: {Content-Type: application/json; charset=utf-8}
    # Slack reports a failure under the status 200.
    error_when: body.ok != `true`
    error_message: body.error
    rate_limited_when: body.error == 'ratelimited'

parts:
  - &channel {type: string, description: "The channel's id, such as C0123456789."}
  - &ts {type: string, description: "The message's `ts`, as a string."}
  - &text {type: string}
  - &blocks {type: array, items: {type: object}}
  - &limit {type: integer, minimum: 1, maximum: 500, description: The most to return. 30 when absent.}
  - &messages
    by: cursor
    items: body.messages
    next: body.response_metadata.next_cursor
    parameter: cursor
    max_items: ${parameters.limit || `30`}
  - &said {messages: "${items[].{ts: ts, user: user, text: text, thread_ts: thread_ts, replies: reply_count}}", truncated: "${truncated}"}

tools:
  - tool_id: post_message
    description: Post a message in a Slack channel, or in a thread.
    parameters_schema:
      required: [channel, text]
      properties: {channel: *channel, text: *text, blocks: *blocks, thread_ts: *ts}
    run:
      url: /chat.postMessage
      body: ${parameters}
      result: "{channel: body.channel, ts: body.ts}"

  - tool_id: update_message
    description: Replace the text of a Slack message that this app posted.
    parameters_schema: {required: [channel, ts, text], properties: {channel: *channel, ts: *ts, text: *text, blocks: *blocks}}
    run:
      url: /chat.update
      body: ${parameters}
      result: "{channel: body.channel, ts: body.ts}"

  - tool_id: add_reaction
    description: React to a Slack message with an emoji.
    parameters_schema:
      required: [channel, ts, name]
      properties: {channel: *channel, ts: *ts, name: {type: string, description: The emoji's name without colons.}}
    run:
      url: /reactions.add
      body: {channel: "${parameters.channel}", timestamp: "${parameters.ts}", name: "${parameters.name}"}
      result: {added: true}

  - tool_id: list_channels
    description: List Slack's public channels that are not archived.
    side_effects: read
    parameters_schema: {properties: {limit: *limit}}
    run:
      url: /conversations.list
      headers: {}
      query: {exclude_archived: true, limit: 200}
      paginate: {by: cursor, items: body.channels, next: body.response_metadata.next_cursor, parameter: cursor, max_items: "${parameters.limit || `30`}"}
      result: {channels: "${items[].{id: id, name: name, topic: topic.value, is_member: is_member}}", truncated: "${truncated}"}

  - tool_id: get_history
    description: Read a Slack channel's messages, newest first.
    side_effects: read
    parameters_schema: {required: [channel], properties: {channel: *channel, oldest: *ts, latest: *ts, limit: *limit}}
    run:
      url: /conversations.history
      headers: {}
      query: {channel: "${parameters.channel}", oldest: "${parameters.oldest}", latest: "${parameters.latest}", limit: 100}
      paginate: *messages
      result: *said

  - tool_id: get_replies
    description: Read a Slack thread, from its first message.
    side_effects: read
    parameters_schema: {required: [channel, ts], properties: {channel: *channel, ts: *ts, limit: *limit}}
    run:
      url: /conversations.replies
      headers: {}
      query: {channel: "${parameters.channel}", ts: "${parameters.ts}", limit: 100}
      paginate: *messages
      result: *said

  - tool_id: find_user
    description: Find a Slack user by their email address.
    side_effects: read
    parameters_schema: {required: [email], properties: {email: *text}}
    run:
      url: /users.lookupByEmail
      headers: {}
      query: {email: "${parameters.email}"}
      result: "body.user.{id: id, name: name, real_name: real_name}"

  - tool_id: search_messages
    description: Search Slack's messages. It needs a user's token with `search:read`, and not a bot's.
    side_effects: read
    parameters_schema:
      required: [query]
      properties: {query: *text, limit: {type: integer, minimum: 1, maximum: 100}, page: {type: integer, minimum: 1}}
    run:
      url: /search.messages
      headers: {}
      query: {query: "${parameters.query}", count: "${parameters.limit || `30`}", page: "${parameters.page}"}
      result: "body.messages.{total: total, messages: matches[].{channel: channel.id, ts: ts, user: user, text: text, url: permalink}}"
