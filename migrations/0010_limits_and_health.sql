-- One row, which some process writes every second. No lease is reaped until commits have gone through for a whole lease.
CREATE TABLE heartbeat (
    beat_at timestamptz NOT NULL,
    steady_since timestamptz NOT NULL,
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row)
);
INSERT INTO heartbeat (beat_at, steady_since) VALUES (now(), '-infinity');

-- Of a finished call that is still due: which of its two messages the broker has taken.
ALTER TABLE executions
    ADD COLUMN is_response_sent boolean NOT NULL DEFAULT false,
    ADD COLUMN is_event_sent boolean NOT NULL DEFAULT false;

-- The weakest tier in which the worker cannot run a tool, from 0 for `none`, and why it can run none at all.
ALTER TABLE worker_pools ADD COLUMN refuses_from smallint, ADD COLUMN problem text;

-- What a tenant stores is the sum of its rows. Writers only add rows, so none waits for another, and the upkeep merges them.
CREATE TABLE storage_use (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant_id text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    bytes bigint NOT NULL
);
CREATE INDEX storage_use_by_tenant ON storage_use (tenant_id, kind);

ALTER TABLE checkpoints ADD COLUMN tenant_id text COLLATE "C" NOT NULL DEFAULT '';
UPDATE checkpoints c SET tenant_id = e.tenant_id FROM executions e WHERE e.id = c.execution_id;

CREATE FUNCTION count_artifact() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO storage_use (tenant_id, kind, bytes)
    VALUES (coalesce(NEW.tenant_id, OLD.tenant_id), 'artifacts', coalesce(NEW.bytes, -OLD.bytes));
    RETURN NULL;
END $$;
CREATE TRIGGER count_storage AFTER INSERT OR DELETE ON artifacts FOR EACH ROW EXECUTE FUNCTION count_artifact();

CREATE FUNCTION count_checkpoint() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO storage_use (tenant_id, kind, bytes)
    VALUES (coalesce(NEW.tenant_id, OLD.tenant_id), 'checkpoints',
        coalesce(octet_length(NEW.content), -octet_length(OLD.content)));
    RETURN NULL;
END $$;
CREATE TRIGGER count_storage AFTER INSERT OR DELETE ON checkpoints FOR EACH ROW EXECUTE FUNCTION count_checkpoint();

CREATE FUNCTION count_tool_files() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO storage_use (tenant_id, kind, bytes)
    VALUES (coalesce(NEW.owner, OLD.owner), 'tool_files',
        coalesce(octet_length(NEW.files), 0) - coalesce(octet_length(OLD.files), 0));
    RETURN NULL;
END $$;
CREATE TRIGGER count_storage AFTER INSERT OR DELETE OR UPDATE OF files ON tools
    FOR EACH ROW EXECUTE FUNCTION count_tool_files();

INSERT INTO storage_use (tenant_id, kind, bytes)
SELECT tenant_id, 'artifacts', sum(bytes) FROM artifacts GROUP BY tenant_id
UNION ALL SELECT tenant_id, 'checkpoints', sum(octet_length(content)) FROM checkpoints GROUP BY tenant_id
UNION ALL SELECT owner, 'tool_files', sum(octet_length(files)) FROM tools GROUP BY owner;
