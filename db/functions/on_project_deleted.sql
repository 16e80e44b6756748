-- A hook. Closes the project and ends its tokens, unless it still has resources.
CREATE OR REPLACE FUNCTION on_project_deleted(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    -- This comes first, because it waits for the project's writers.
    UPDATE projects SET deleted = true WHERE name = (c.resource).name;
    IF EXISTS (SELECT FROM resources WHERE project = (c.resource).name) OR EXISTS (SELECT FROM runs WHERE project || '' = (c.resource).name) THEN
        RAISE object_in_use;
    END IF;
    UPDATE tokens SET revoked_at = now() WHERE project = (c.resource).name AND revoked_at IS NULL;
    DELETE FROM join_tokens WHERE project = (c.resource).name;
    RETURN '{}';
END $$;
