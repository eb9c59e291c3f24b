-- `first_started_at` is the start of the first attempt, once that has ended without ending the call.
-- A durable call's clock and timeout count from it. A call that `awaits_hooks` has its result
-- judged before it finishes.
ALTER TABLE executions
    ADD COLUMN first_started_at timestamptz,
    ADD COLUMN awaits_hooks boolean NOT NULL DEFAULT false;

-- What tools remember for one owner's session. `scope` and `key` are keyed hashes, and `content` is
-- encrypted.
CREATE TABLE session_memory (
    scope bytea,
    key bytea,
    tenant_id text COLLATE "C" NOT NULL,
    content bytea NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (scope, key)
);
CREATE INDEX session_memory_expiring ON session_memory (expires_at);

-- Memory shares the quota of checkpoints. An entry also counts for its row.
CREATE FUNCTION count_session_memory() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO storage_use (tenant_id, kind, bytes)
    VALUES (coalesce(NEW.tenant_id, OLD.tenant_id), 'checkpoints',
        coalesce(octet_length(NEW.content) + 128, 0) - coalesce(octet_length(OLD.content) + 128, 0));
    RETURN NULL;
END $$;
CREATE TRIGGER count_storage AFTER INSERT OR DELETE OR UPDATE ON session_memory
    FOR EACH ROW EXECUTE FUNCTION count_session_memory();
