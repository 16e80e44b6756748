-- A hook. Opens a new project's feed.
CREATE OR REPLACE FUNCTION on_project_applied(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    IF c.op = 'ADDED' THEN
        PERFORM open_project((c.resource).name);
    END IF;
    RETURN '{}';
END $$;
