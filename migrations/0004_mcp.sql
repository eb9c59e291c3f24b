ALTER TABLE tools
    DROP CONSTRAINT tools_status_check,
    ADD CONSTRAINT tools_status_check CHECK (status IN ('active', 'held', 'deprecated', 'disabled', 'removed')),
    -- The MCP server that it is, or is a tool of.
    ADD server text COLLATE "C",
    -- Of a held tool: what its server now lists for it, as JSON, which is `null` where it lists nothing.
    ADD upstream text;
CREATE INDEX tools_of_server ON tools (owner, server) WHERE server IS NOT NULL;

-- Where each session of a stateful MCP server lives. An absent session, agent or user is ''.
CREATE TABLE mcp_sessions (
    tenant_id text COLLATE "C",
    server text COLLATE "C",
    session_id text COLLATE "C",
    agent_did text COLLATE "C",
    user_id text COLLATE "C",
    worker_id uuid NOT NULL,
    -- The process that has its state: first for calls that merely name their user, then for those of the verified user.
    -- Null before the first call, and once a loss has been reported.
    connections uuid[] NOT NULL DEFAULT '{NULL,NULL}',
    used_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, server, session_id, agent_did, user_id)
);
