-- A hook. Has the project's standing orders worked out from now on.
CREATE OR REPLACE FUNCTION on_standing_applied(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO standing_projects (project) VALUES (p_project) ON CONFLICT (project) DO UPDATE SET version = excluded.version;
    RETURN '{}';
END $$;
