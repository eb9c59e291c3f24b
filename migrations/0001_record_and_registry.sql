-- One row. It lets a process with another TOOLBUS_MASTER_KEY stop before it writes anything.
CREATE TABLE installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    master_check bytea NOT NULL
);

CREATE TABLE tenants (
    id text COLLATE "C" PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE keys (
    id uuid PRIMARY KEY,
    tenant_id text COLLATE "C" NOT NULL REFERENCES tenants,
    hash bytea NOT NULL UNIQUE,
    role text NOT NULL,
    agent_did text,
    project_id text,
    tools text[],
    -- The limits, mounts and hosts that its calls nest under.
    bounds jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);
CREATE INDEX keys_of_tenant ON keys (tenant_id, id);

-- A row is one version. Only its status ever changes.
CREATE TABLE tools (
    id uuid PRIMARY KEY,
    -- A tenant, or '' for a tool that every tenant has.
    owner text COLLATE "C" NOT NULL,
    tool_id text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    status text NOT NULL DEFAULT 'active' CHECK (status IN ('active', 'deprecated', 'disabled', 'removed')),
    -- The manifest without its files. Text and not jsonb, which reorders keys and refuses NUL.
    definition text NOT NULL,
    files bytea NOT NULL,
    -- Of the files, and of the image if there is one.
    files_hash bytea NOT NULL,
    -- What its packages or its image resolved to, as JSON.
    pinned text,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (owner, tool_id, version)
);

CREATE TABLE worker_pools (
    worker_id uuid,
    pool text COLLATE "C",
    slots integer NOT NULL,
    isolation text,
    alive_until timestamptz NOT NULL,
    PRIMARY KEY (worker_id, pool)
);

CREATE SEQUENCE fencing_tokens;

CREATE TABLE executions (
    id uuid PRIMARY KEY,
    -- Raised by every change of state, and matched by every write.
    revision integer NOT NULL DEFAULT 0,
    attempts integer NOT NULL DEFAULT 0,
    retries integer NOT NULL DEFAULT 0,
    losses integer NOT NULL DEFAULT 0,
    fallbacks integer NOT NULL DEFAULT 0,
    waits integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- The place in the tenant's line: the time of admission, moved by the priority.
    rank_at timestamptz NOT NULL,
    -- When the upkeep looks at the row. For a running row this is the end of the lease. Null once announced.
    due_at timestamptz,
    expires_at timestamptz,
    wait_until timestamptz,
    started_at timestamptz,
    finished_at timestamptz,
    fencing_token bigint,
    key_id uuid,
    tool_ref uuid,
    claim uuid,
    worker_id uuid,
    -- The id that the first delivery would have had, once it has turned up. See `expects_twin`.
    twin uuid,
    cancel_requested boolean NOT NULL DEFAULT false,
    -- A duplicate or a call with the same idempotency key waits for this outcome.
    awaited boolean NOT NULL DEFAULT false,
    -- Made from a redelivered request with no id, whose first delivery may still turn up.
    expects_twin boolean NOT NULL DEFAULT false,
    state text COLLATE "C" NOT NULL CHECK (state IN ('held', 'queued', 'delayed', 'running', 'finished')),
    status text,
    error_code text,
    tenant_id text COLLATE "C" NOT NULL,
    invocation_id text COLLATE "C" NOT NULL,
    agent_did text,
    user_id text,
    session_id text,
    project_id text,
    tool_id text NOT NULL,
    tool_version text,
    pool text COLLATE "C" NOT NULL,
    wait text,
    -- Keyed hashes.
    fingerprint bytea NOT NULL,
    idempotency_hash bytea,
    delivery_hash bytea,
    lock_key bytea,
    cache_key bytea,
    waits_on bytea,
    -- JSON as bytes, so that digits, key order and NUL all survive. `call` is encrypted for a sensitive tool.
    reply bytea NOT NULL,
    call bytea,
    metadata bytea,
    outcome bytea,
    -- Attempts that did not end the call.
    history jsonb,
    UNIQUE (tenant_id, invocation_id),
    CHECK ((state = 'running') = (claim IS NOT NULL)),
    CHECK ((state = 'finished') = (status IS NOT NULL)),
    CHECK (state = 'finished' OR due_at IS NOT NULL)
) WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX executions_of_tenant ON executions (tenant_id, id);
CREATE INDEX executions_due ON executions (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX executions_held ON executions (pool, tenant_id, rank_at, id) WHERE state = 'held';
CREATE INDEX executions_active ON executions (pool, tenant_id) WHERE state IN ('queued', 'running');
CREATE INDEX executions_waiting ON executions (waits_on, rank_at) WHERE waits_on IS NOT NULL;
-- Backs the locks in Redis, so that an emptied Redis cannot make two holders.
CREATE UNIQUE INDEX executions_lock ON executions (lock_key) WHERE state = 'running' AND lock_key IS NOT NULL;
CREATE UNIQUE INDEX executions_idempotency ON executions (idempotency_hash) WHERE idempotency_hash IS NOT NULL;
CREATE UNIQUE INDEX executions_delivery ON executions (delivery_hash) WHERE delivery_hash IS NOT NULL;

-- Further senders of an unfinished call. A row goes once its sender has been answered.
CREATE TABLE replies (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    execution_id uuid NOT NULL,
    reply bytea NOT NULL,
    due_at timestamptz NOT NULL
);
CREATE INDEX replies_of_execution ON replies (execution_id);
CREATE INDEX replies_due ON replies (due_at);

-- Cancels that may have overtaken their requests. An absent agent or user is ''.
CREATE TABLE cancellations (
    tenant_id text COLLATE "C",
    invocation_id text COLLATE "C",
    agent_did text,
    user_id text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, invocation_id, agent_did, user_id)
);

-- A row is one stored copy. Content is written under the copy's own id, so deleting an expired copy cannot harm a new one.
CREATE TABLE artifacts (
    copy uuid PRIMARY KEY,
    tenant_id text COLLATE "C" NOT NULL,
    -- The SHA-256 of the content.
    id text COLLATE "C" NOT NULL,
    bytes bigint NOT NULL,
    media_type text NOT NULL,
    in_bucket boolean NOT NULL,
    is_whole boolean NOT NULL DEFAULT false,
    expires_at timestamptz NOT NULL
);
CREATE INDEX artifacts_of_tenant ON artifacts (tenant_id, id);
CREATE INDEX artifacts_expiring ON artifacts (expires_at);

CREATE TABLE artifact_parts (
    copy uuid REFERENCES artifacts ON DELETE CASCADE,
    number integer,
    content bytea NOT NULL,
    PRIMARY KEY (copy, number)
);
