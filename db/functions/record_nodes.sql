-- Records what an edge says of its nodes. Word of an older connection than the one on record changes nothing.
-- Says whether any resource changed.
CREATE OR REPLACE FUNCTION record_nodes(p_project text, p_replica uuid, p_nodes node_state[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    n node_state;
    m machines;
BEGIN
    FOREACH n IN ARRAY p_nodes LOOP
        UPDATE machines SET node_generation = n.generation, version = left(n.version, 64),
            node_replica = CASE WHEN n.online THEN p_replica END,
            node = CASE WHEN NOT n.online THEN offline(n.reason) ELSE jsonb_strip_nulls(jsonb_build_object(
                'state', 'Online', 'providers', n.providers, 'troubles', nullif(n.troubles, '{}'), 'models', nullif(n.models, '{}'),
                'since', CASE WHEN node_generation = n.generation AND node_replica IS NOT NULL THEN node ->> 'since' ELSE rfc3339(now()) END)) END
        WHERE uid = n.machine AND project = p_project AND revoked_at IS NULL AND NOT held
          AND CASE WHEN node_replica IS NULL THEN n.online ELSE n.generation >= node_generation END
        RETURNING * INTO m;
        IF FOUND THEN
            v_changes := v_changes || publish_machine(v_revision, m);
        END IF;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN cardinality(v_changes) > 0;
END $$;
