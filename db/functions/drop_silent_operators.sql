CREATE OR REPLACE FUNCTION drop_silent_operators(p_project text, p_clusters text[], p_patience interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_cluster text;
BEGIN
    FOR v_cluster IN DELETE FROM operators WHERE project = p_project AND cluster = ANY(p_clusters) AND seen_at < now() - p_patience
                     RETURNING cluster LOOP
        v_changes := v_changes || set_status(p_project, v_revision, 'Cluster', v_cluster, (
            SELECT (status::jsonb || '{"phase": "Offline", "reason": "its operator has stopped reporting"}')::text FROM resources
            WHERE (project, kind, cluster, namespace, name) = (p_project, 'Cluster', '', '', v_cluster)));
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
