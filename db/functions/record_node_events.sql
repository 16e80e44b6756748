-- Keeps each machine's last ten. An event that it has already changes nothing.
CREATE OR REPLACE FUNCTION record_node_events(p_project text, p_events node_event[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_machine uuid;
    m machines;
BEGIN
    FOR v_machine IN SELECT DISTINCT machine FROM unnest(p_events) LOOP
        UPDATE machines SET node_events = (
            SELECT jsonb_agg(event ORDER BY event ->> 'at') FROM (
                SELECT event FROM (
                    SELECT jsonb_array_elements(node_events)
                    UNION SELECT e.event || jsonb_build_object('at', rfc3339(e.at)) FROM unnest(p_events) e WHERE e.machine = v_machine
                ) known (event) ORDER BY event ->> 'at' DESC LIMIT 10) latest)
        WHERE uid = v_machine AND project = p_project AND revoked_at IS NULL RETURNING * INTO m;
        IF FOUND THEN
            v_changes := v_changes || publish_machine(v_revision, m);
        END IF;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
