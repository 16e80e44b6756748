CREATE OR REPLACE FUNCTION machine_status(m machines) RETURNS text LANGUAGE sql STABLE
    RETURN json_build_object(
        'phase', CASE WHEN m.revoked_at IS NOT NULL THEN 'Revoked'
                      WHEN 'Online' IN (m.worker ->> 'state', m.node ->> 'state') THEN 'Online' ELSE 'Offline' END,
        'cluster', m.cluster, 'version', m.version, 'worker', m.worker, 'node', m.node || jsonb_strip_nulls(jsonb_build_object('events', m.node_events)))::text;
