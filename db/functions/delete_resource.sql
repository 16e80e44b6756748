-- Deletes the resource that has this key and uid, and gives it as it was. Gives null if there is none.
CREATE OR REPLACE FUNCTION delete_resource(
    p_project text, p_kind text, p_cluster text, p_namespace text, p_name text, p_uid uuid, p_actor text, p_hook text, p_hook_argument text
) RETURNS resource LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_change change;
    v_further change[] := '{}';
    r resources;
BEGIN
    DELETE FROM resources WHERE (project, kind, cluster, namespace, name, uid) = (p_project, p_kind, p_cluster, p_namespace, p_name, p_uid)
    RETURNING * INTO r;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    r.revision := v_revision;
    v_change := ROW('DELETED', resource_of(r), NULL, NULL);
    IF p_hook IS NOT NULL THEN
        v_further := call_hook(p_hook, p_project, v_revision, v_change, p_hook_argument);
    END IF;
    PERFORM append_feed(p_project, v_change || v_further);
    INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'delete', ARRAY[target_of(v_change.resource)]);
    RETURN v_change.resource;
END $$;
