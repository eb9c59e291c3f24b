-- Files are stored once for all the versions and tools of an owner that have the same ones.
CREATE TABLE tool_files (
    owner text COLLATE "C",
    -- The `files_hash` of those versions.
    hash bytea,
    content bytea NOT NULL,
    PRIMARY KEY (owner, hash)
);

DROP TRIGGER count_storage ON tools;
DELETE FROM storage_use WHERE kind = 'tool_files';
CREATE OR REPLACE FUNCTION count_tool_files() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO storage_use (tenant_id, kind, bytes)
    VALUES (coalesce(NEW.owner, OLD.owner), 'tool_files',
        coalesce(octet_length(NEW.content), -octet_length(OLD.content)));
    RETURN NULL;
END $$;
CREATE TRIGGER count_storage AFTER INSERT OR DELETE ON tool_files FOR EACH ROW EXECUTE FUNCTION count_tool_files();

INSERT INTO tool_files (owner, hash, content)
SELECT owner, files_hash, files FROM tools WHERE status <> 'removed'
ON CONFLICT DO NOTHING;

ALTER TABLE tools
    DROP COLUMN files,
    ADD COLUMN is_draft boolean NOT NULL DEFAULT false,
    -- When a later registration took this draft's place.
    ADD COLUMN replaced_at timestamptz CHECK (replaced_at IS NULL OR is_draft);
CREATE INDEX tools_by_files ON tools (owner, files_hash) WHERE status <> 'removed';
CREATE INDEX tools_replaced ON tools (replaced_at) WHERE replaced_at IS NOT NULL;

-- Deletes files once no version has them. A registration locks the row of its files. The deletion is a statement of
-- its own, so that it sees the versions of a registration for which the lock had to wait.
CREATE FUNCTION release_tool_files() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM FROM tool_files WHERE owner = OLD.owner AND hash = OLD.files_hash FOR UPDATE;
    DELETE FROM tool_files
    WHERE owner = OLD.owner AND hash = OLD.files_hash AND NOT EXISTS (
        SELECT FROM tools WHERE owner = OLD.owner AND files_hash = OLD.files_hash AND status <> 'removed');
    RETURN NULL;
END $$;
CREATE TRIGGER release_files AFTER DELETE OR UPDATE OF status ON tools
    FOR EACH ROW EXECUTE FUNCTION release_tool_files();

-- The worker's TOOLBUS_ALLOW_PATHS.
ALTER TABLE worker_pools ADD COLUMN allow_paths text[] NOT NULL DEFAULT '{}';
