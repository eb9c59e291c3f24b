-- The transaction that last made a call held, queued or running, or renewed its lease. It lets the
-- scheduler read only what has changed, however many old versions of rows a snapshot keeps.
ALTER TABLE executions ADD COLUMN written_by bigint, ALTER COLUMN rank_at DROP NOT NULL;
ALTER TABLE executions ALTER COLUMN written_by SET DEFAULT pg_current_xact_id()::text::bigint;
UPDATE executions SET written_by = DEFAULT WHERE due_at IS NOT NULL;

DROP INDEX executions_active;
CREATE INDEX executions_active ON executions (written_by) WHERE state IN ('queued', 'running');
-- The second condition keeps the planner from using this index in place of `executions_held`.
CREATE INDEX executions_newly_held ON executions (written_by)
    WHERE state = 'held' AND written_by IS NOT NULL;

-- The quarter of a second in which an id was made. Ids and their periods sort alike.
CREATE FUNCTION id_period(id uuid) RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN substring(uuid_send(id) FOR 5);

-- The indexes for lists hold a row only once it has been announced. They end in the period and not
-- the id, so PostgreSQL stores the key of a period's calls once.
DROP INDEX executions_of_tenant, executions_by_tool, executions_by_key, executions_by_agent,
    executions_by_user, executions_by_session, executions_by_project, executions_by_status,
    executions_by_code;
CREATE INDEX executions_of_tenant ON executions (tenant_id, id_period(id))
    WHERE due_at IS NULL;
CREATE INDEX executions_by_tool ON executions (tenant_id, tool_id, id_period(id))
    WHERE due_at IS NULL;
CREATE INDEX executions_by_key ON executions (key_id, id_period(id))
    WHERE due_at IS NULL AND key_id IS NOT NULL;
CREATE INDEX executions_by_agent ON executions (tenant_id, agent_did, id_period(id))
    WHERE due_at IS NULL AND agent_did IS NOT NULL;
CREATE INDEX executions_by_user ON executions (tenant_id, user_id, id_period(id))
    WHERE due_at IS NULL AND user_id IS NOT NULL;
CREATE INDEX executions_by_session ON executions (tenant_id, session_id, id_period(id))
    WHERE due_at IS NULL AND session_id IS NOT NULL;
CREATE INDEX executions_by_project ON executions (tenant_id, project_id, id_period(id))
    WHERE due_at IS NULL AND project_id IS NOT NULL;
CREATE INDEX executions_by_status ON executions (tenant_id, status, id_period(id))
    WHERE due_at IS NULL AND status <> 'success';
CREATE INDEX executions_by_code ON executions (tenant_id, error_code, id_period(id))
    WHERE due_at IS NULL AND error_code IS NOT NULL;

-- A row is written again soon after it is inserted. Without room for that, pages split in half.
ALTER INDEX executions_pkey SET (fillfactor = 65);
ALTER INDEX executions_tenant_id_invocation_id_key SET (fillfactor = 70);

CREATE INDEX audit_pending_ready ON audit_pending (ready_at, id);

-- A row of the audit trail is now a block of consecutive entries, which PostgreSQL compresses
-- together. `hashes` has 20 bytes for each entry, and `entries` is an array. An existing row has
-- one hash and a bare entry, and so reads as a block of one without being rewritten.
ALTER TABLE audit RENAME COLUMN seq TO first_seq;
ALTER TABLE audit RENAME COLUMN hash TO hashes;
ALTER TABLE audit RENAME COLUMN entry TO entries;

CREATE VIEW audit_entries AS
SELECT tenant_id, first_seq, first_seq + number - 1 AS seq,
    substring(hashes FROM number::int * 20 - 19 FOR 20) AS hash, entry
FROM audit, jsonb_path_query(entries, 'lax $[*]') WITH ORDINALITY AS e(entry, number);
