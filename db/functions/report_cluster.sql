CREATE OR REPLACE FUNCTION report_cluster(p_project text, p_cluster text, p_status text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := use_clusters(p_project, v_revision, ARRAY[p_cluster]);
BEGIN
    INSERT INTO operators VALUES (p_project, p_cluster) ON CONFLICT (project, cluster) DO UPDATE SET seen_at = now();
    PERFORM append_feed(p_project, v_changes || set_status(p_project, v_revision, 'Cluster', p_cluster, p_status));
END $$;
