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

-- Like the other indexes for lists, this now holds a row only once it has been announced.
DROP INDEX executions_of_tenant;
CREATE INDEX executions_of_tenant ON executions (tenant_id, id) WHERE due_at IS NULL;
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
