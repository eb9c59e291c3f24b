-- Why a call was made. It is null for an ordinary call.
-- An internal call is work that a worker hands to the coordinators, and no caller ever sees it.
ALTER TABLE executions
    ADD COLUMN purpose text,
    ADD COLUMN is_internal boolean NOT NULL DEFAULT false;

-- A call that a coordinator runs is claimed and leased like any other, in the pool with no name.
UPDATE executions SET wait = 'coordinator', pool = '' WHERE wait = 'steps';

-- A server's own id ends in two underscores, and a child call names it only to read a resource.
UPDATE executions SET purpose = 'read_server_resource'
WHERE due_at IS NOT NULL AND status IS NULL AND parent_id IS NOT NULL AND right(tool_id, 2) = '__';

-- A checkpoint that was still to be mirrored becomes an internal call. The other rows of `asks`
-- were awaited by attempts that have ended with their workers, and a new attempt asks again.
INSERT INTO executions (
    id, tenant_id, invocation_id, parent_id, purpose, is_internal, lock_key,
    tool_id, pool, fingerprint, reply, state, wait, rank_at, due_at
)
SELECT gen_random_uuid(), e.tenant_id, 'toolbus.' || replace(e.id::text, '-', '') || '.mirror',
    e.id, 'mirror_checkpoint', true, uuid_send(e.id),
    '', '', '', '', 'delayed', 'coordinator', now(), now()
FROM asks JOIN executions e ON e.id = asks.execution_id
WHERE asks.id = asks.execution_id;

DROP TABLE asks;
