CREATE OR REPLACE FUNCTION machine_status(m machines) RETURNS text LANGUAGE sql STABLE
    RETURN json_strip_nulls(json_build_object(
        'phase', CASE WHEN m.revoked_at IS NOT NULL THEN 'Revoked'
                      WHEN 'Online' IN (m.worker ->> 'state', m.node ->> 'state') THEN 'Online' ELSE 'Offline' END,
        'reason', CASE WHEN m.held THEN 'it is held since a restore, until an owner runs `outrigger restore confirm`'
                       ELSE coalesce('a clone of it was refused at ' || (m.worker ->> 'cloneSeenAt')
                            || ': another agent runs from a copy of its directory, and must join with an empty one', m.trouble) END,
        'held', nullif(m.held, false), 'cluster', m.cluster, 'version', m.version, 'worker', m.worker, 'node', m.node || jsonb_strip_nulls(jsonb_build_object('events', m.node_events)),
        'facts', m.facts))::text;
