-- Brings the status of each Provider in line with what the nodes serve.
CREATE OR REPLACE FUNCTION publish_providers(p_project text, p_revision bigint) RETURNS change[] LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[] := '{}';
    v_nodes jsonb;
    v_trouble text;
    p record;
BEGIN
    FOR p IN SELECT name, unplaced FROM resources WHERE project = p_project AND kind = 'Provider' LOOP
        v_nodes := coalesce(v_nodes, (
            SELECT coalesce(jsonb_object_agg(provider, nodes), '{}') FROM (
                SELECT provider, count(*) nodes FROM machines, jsonb_array_elements_text(node -> 'providers') provider
                WHERE project = p_project GROUP BY provider) served));
        v_trouble := NULL;
        IF NOT v_nodes ? p.name THEN
            SELECT format('on machine %s: %s', name, node -> 'troubles' ->> p.name) INTO v_trouble
            FROM machines WHERE project = p_project AND node -> 'troubles' ? p.name ORDER BY name LIMIT 1;
        END IF;
        v_changes := v_changes || set_status(p_project, p_revision, 'Provider', p.name, CASE
            WHEN v_nodes ? p.name THEN format('{"phase":"Ready","nodes":%s}', v_nodes -> p.name)
            WHEN p.unplaced AND (SELECT count(*) FROM (SELECT FROM machines WHERE project = p_project AND revoked_at IS NULL LIMIT 2) two) = 2
            THEN '{"phase":"Pending","nodes":0,"reason":"it needs a placement, since several machines have joined"}'
            WHEN v_trouble IS NOT NULL THEN format('{"phase":"Pending","nodes":0,"reason":%s}', to_json(v_trouble))
            ELSE '{"phase":"Pending","nodes":0,"reason":"no node that is online matches its placement"}' END);
    END LOOP;
    RETURN v_changes;
END $$;
