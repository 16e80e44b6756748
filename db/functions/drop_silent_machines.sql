-- Marks as offline the sides of up to `p_limit` machines that these replicas held.
CREATE OR REPLACE FUNCTION drop_silent_machines(p_project text, p_replicas uuid[], p_limit integer, p_worker_reason text, p_node_reason text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    m machines;
BEGIN
    FOR m IN SELECT * FROM machines
             WHERE project = p_project AND (worker_replica = ANY(p_replicas) OR node_replica = ANY(p_replicas)) LIMIT p_limit LOOP
        IF m.worker_replica = ANY(p_replicas) THEN
            UPDATE machines SET session = NULL, worker_replica = NULL, worker = worker || offline(p_worker_reason)
            WHERE uid = m.uid RETURNING * INTO m;
        END IF;
        IF m.node_replica = ANY(p_replicas) THEN
            UPDATE machines SET node_replica = NULL, node = offline(p_node_reason) WHERE uid = m.uid RETURNING * INTO m;
        END IF;
        v_changes := v_changes || publish_machine(v_revision, m);
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
