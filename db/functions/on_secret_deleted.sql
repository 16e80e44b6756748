-- A hook. Deletes the secret's value.
CREATE OR REPLACE FUNCTION on_secret_deleted(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM secrets WHERE (project, name) = (p_project, (c.resource).name);
    RETURN '{}';
END $$;
