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
