-- A hook. Requests a tick of each architecture that names the resource.
CREATE OR REPLACE FUNCTION wake_architectures_using(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE architectures SET asked = true, due = now(), version = DEFAULT
    WHERE project = p_project AND (c.resource).kind || '/' || (c.resource).name = ANY(uses)
      AND ((c.resource).cluster = '' OR ((c.resource).cluster, (c.resource).namespace) = (cluster, namespace));
    RETURN '{}';
END $$;
