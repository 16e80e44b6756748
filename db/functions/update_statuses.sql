-- Sets the statuses of resources of one kind. It passes over one that has changed since it was read. Says whether it changed any.
CREATE OR REPLACE FUNCTION update_statuses(p_project text, p_kind text, p_updates status_update[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    u status_update;
    r resources;
BEGIN
    FOREACH u IN ARRAY p_updates LOOP
        FOR r IN UPDATE resources SET status = u.status, revision = v_revision
                 WHERE (project, kind, cluster, namespace, name, revision) = (p_project, p_kind, u.cluster, u.namespace, u.name, u.revision)
                   AND status <> u.status RETURNING * LOOP
            v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
        END LOOP;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN cardinality(v_changes) > 0;
END $$;
