-- What an `oauth2` credential has been granted, for the tenant ('') or for one user.
CREATE TABLE grants (
    credential_id uuid,
    user_id text COLLATE "C",
    -- New with each consent.
    id uuid NOT NULL,
    -- Raised with each new token.
    revision bigint NOT NULL DEFAULT 0,
    sealed bytea,
    -- Whoever is fetching a token, and until when the others wait for it.
    holder uuid,
    held_until timestamptz,
    PRIMARY KEY (credential_id, user_id)
);
CREATE TRIGGER changed AFTER UPDATE OF id ON grants EXECUTE FUNCTION announce_change();

-- The outcome that a webhook's receiver has sent, until the upkeep has ended the call with it.
ALTER TABLE executions ADD callback bytea;
