-- A hook. Requests a tick of the architecture that was applied.
CREATE OR REPLACE FUNCTION wake_architecture(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO architectures (uid, project, cluster, namespace, name)
    VALUES ((c.resource).uid, p_project, (c.resource).cluster, (c.resource).namespace, (c.resource).name)
    ON CONFLICT (uid) DO UPDATE SET asked = true, due = now(), version = DEFAULT;
    RETURN '{}';
END $$;
