-- A hook. Tells whoever keeps a project's roles and bindings in memory that they have changed.
CREATE OR REPLACE FUNCTION on_policy_changed(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE projects SET policy = p_revision WHERE name = p_project;
    RETURN '{}';
END $$;
