-- A hook. Forgets the cluster's operator, unless something is still in the cluster.
CREATE OR REPLACE FUNCTION on_cluster_deleted(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM resources WHERE project = p_project AND location = (c.resource).name) THEN
        RAISE object_in_use;
    END IF;
    DELETE FROM operators WHERE (project, cluster) = (p_project, (c.resource).name);
    RETURN '{}';
END $$;
