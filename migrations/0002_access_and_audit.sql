-- The data keys, sealed once for each master key that may open them. Empty until the first rotation.
CREATE TABLE keyring (
    master_check bytea PRIMARY KEY,
    sealed bytea NOT NULL
);

ALTER TABLE tenants ADD settings jsonb NOT NULL DEFAULT '{}';
ALTER TABLE keys ADD user_id text, ADD act_for_users boolean NOT NULL DEFAULT false;
ALTER TABLE artifacts ADD is_sealed boolean NOT NULL DEFAULT false;
-- `share` is what the call takes of its agent's memory and CPU.
ALTER TABLE executions ADD token_id text, ADD share jsonb;
CREATE INDEX executions_undecided ON executions (tenant_id, id) WHERE state = 'delayed' AND wait = 'approval';

CREATE TABLE issuers (
    tenant_id text COLLATE "C" REFERENCES tenants,
    name text COLLATE "C",
    definition jsonb NOT NULL,
    -- What its `jwks_url` last gave.
    jwks text,
    fetched_at timestamptz NOT NULL DEFAULT now(),
    tried_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);

CREATE TABLE revoked_tokens (
    tenant_id text COLLATE "C" REFERENCES tenants,
    id text COLLATE "C",
    revoked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, id)
);

CREATE TABLE policies (
    tenant_id text COLLATE "C" REFERENCES tenants,
    name text COLLATE "C",
    rego text NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);

CREATE TABLE credentials (
    tenant_id text COLLATE "C" REFERENCES tenants,
    name text COLLATE "C",
    -- '' for the tenant's own.
    user_id text COLLATE "C",
    -- New with each value.
    id uuid NOT NULL,
    -- For lists only. What counts is sealed.
    kind text NOT NULL,
    hosts text[] NOT NULL,
    sealed bytea NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name, user_id)
);

CREATE TABLE projects (
    tenant_id text COLLATE "C" REFERENCES tenants,
    id text COLLATE "C",
    settings jsonb NOT NULL,
    -- The calls counted against the rate limit and the quota.
    window_end timestamptz,
    window_calls bigint NOT NULL DEFAULT 0,
    day date,
    day_calls bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant_id, id)
);

-- A project's tools and members.
CREATE TABLE project_entries (
    tenant_id text COLLATE "C",
    project_id text COLLATE "C",
    list text COLLATE "C" CHECK (list IN ('tool', 'agent', 'user')),
    entry text COLLATE "C",
    PRIMARY KEY (tenant_id, project_id, list, entry),
    FOREIGN KEY (tenant_id, project_id) REFERENCES projects ON DELETE CASCADE
);

-- Counted by the statement that seals a call's audit entry, and so exactly once. An absent agent is ''.
CREATE TABLE project_usage (
    tenant_id text COLLATE "C",
    project_id text COLLATE "C",
    day date,
    tool_id text COLLATE "C",
    agent_did text COLLATE "C",
    calls bigint NOT NULL,
    failed bigint NOT NULL,
    duration_ms bigint NOT NULL,
    PRIMARY KEY (tenant_id, project_id, day, tool_id, agent_did)
);

-- What has yet to be sealed: a finished execution, noted by the statement that finished it, or a whole entry.
CREATE TABLE audit_pending (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    ready_at timestamptz NOT NULL DEFAULT now(),
    execution_id uuid,
    tenant_id text,
    entry jsonb
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- One chain for each tenant, and for the operator as ''.
CREATE TABLE audit (
    tenant_id text COLLATE "C",
    seq bigint,
    hash bytea NOT NULL,
    entry jsonb NOT NULL,
    PRIMARY KEY (tenant_id, seq)
);

-- `link` is a keyed hash of the last entry's, so it cannot be moved back to hide a cut tail.
CREATE TABLE audit_heads (
    tenant_id text COLLATE "C" PRIMARY KEY,
    seq bigint NOT NULL,
    link bytea NOT NULL
);

CREATE FUNCTION announce_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('toolbus_changes', '');
    RETURN NULL;
END $$;
CREATE TRIGGER changed AFTER UPDATE ON tenants EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT OR DELETE OR UPDATE OF definition, jwks ON issuers EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT ON revoked_tokens EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT OR DELETE OR UPDATE ON policies EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT OR DELETE OR UPDATE ON credentials EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT OR DELETE OR UPDATE OF settings ON projects EXECUTE FUNCTION announce_change();
CREATE TRIGGER changed AFTER INSERT OR DELETE ON project_entries EXECUTE FUNCTION announce_change();
