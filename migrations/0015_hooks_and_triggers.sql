CREATE TABLE hooks (
    tenant_id text COLLATE "C" REFERENCES tenants,
    name text COLLATE "C",
    definition jsonb NOT NULL,
    -- The key that stored the hook, with whose rights its tool is called.
    key_id uuid NOT NULL REFERENCES keys,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);
CREATE TRIGGER changed AFTER INSERT OR DELETE OR UPDATE ON hooks EXECUTE FUNCTION announce_change();

CREATE TABLE triggers (
    -- The ids of its calls begin with this. It stays the same when the trigger is replaced.
    id uuid PRIMARY KEY,
    tenant_id text COLLATE "C" NOT NULL REFERENCES tenants,
    name text COLLATE "C" NOT NULL,
    -- The key that stored the trigger, with whose rights its tool is called.
    key_id uuid NOT NULL REFERENCES keys,
    -- The whole definition, encrypted. The next four columns repeat what statements need of it.
    sealed bytea NOT NULL,
    -- The cron expression and its time zone. It is null for a trigger on events.
    schedule text,
    events text[] NOT NULL,
    tool_names text[] NOT NULL,
    tool_prefixes text[] NOT NULL,
    -- The earliest time of the schedule that has not fired.
    scheduled_at timestamptz,
    -- No coordinator takes the trigger before this. It is null once the trigger has stopped.
    due_at timestamptz,
    -- These are encrypted, since a refusal may quote the parameters.
    last_firing bytea,
    last_refusal bytea,
    dropped_events bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (tenant_id, name)
);
CREATE INDEX triggers_scheduled ON triggers (due_at) WHERE scheduled_at IS NOT NULL;

-- The events on which a trigger has yet to fire. The last four columns are the call's when the
-- event happened, since a call that was approved may go on to another tool.
CREATE TABLE trigger_events (
    trigger_id uuid REFERENCES triggers ON DELETE CASCADE,
    id bigint GENERATED ALWAYS AS IDENTITY,
    kind text NOT NULL,
    execution_id uuid NOT NULL,
    tool_id text NOT NULL,
    tool_version text,
    attempts integer NOT NULL,
    fallbacks integer NOT NULL,
    PRIMARY KEY (trigger_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
