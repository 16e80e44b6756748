-- Gives a cluster this status, unless its operator has reported within `p_timeout`.
CREATE OR REPLACE FUNCTION drop_silent_operator(p_project text, p_cluster text, p_timeout interval, p_status text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
BEGIN
    DELETE FROM operators WHERE (project, cluster) = (p_project, p_cluster) AND seen_at < now() - p_timeout;
    IF FOUND THEN
        PERFORM append_feed(p_project, set_status(p_project, v_revision, 'Cluster', p_cluster, p_status));
    END IF;
END $$;
