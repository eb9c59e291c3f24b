-- The call on whose behalf this one is made, and with which it ends.
ALTER TABLE executions ADD parent_id uuid;

-- A chain is a whole state and the deltas after it. `content` is compressed, then encrypted.
CREATE TABLE checkpoints (
    execution_id uuid,
    -- The attempt in the upper half, so that no two attempts can write the same one.
    number bigint,
    -- The number of its chain's first.
    base bigint NOT NULL,
    tool_id text NOT NULL,
    name text,
    bytes integer NOT NULL,
    content bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (execution_id, number)
);
CREATE INDEX checkpoints_expiring ON checkpoints (expires_at);

-- What a call has read through the document bridge, under a keyed hash of the ref or the query. Encrypted.
CREATE TABLE pins (
    execution_id uuid,
    key bytea,
    content bytea NOT NULL,
    PRIMARY KEY (execution_id, key)
);

-- What workers ask of coordinators for a running call. Question and answer are encrypted.
CREATE TABLE asks (
    id uuid PRIMARY KEY,
    execution_id uuid NOT NULL,
    question bytea NOT NULL,
    answer bytea,
    -- Raised whenever it is asked again.
    round integer NOT NULL DEFAULT 0,
    tries integer NOT NULL DEFAULT 0,
    due_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX asks_due ON asks (due_at);
