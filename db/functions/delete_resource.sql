-- Deletes the resource that has this key and uid, and gives it as it was. Gives null if there is none.
CREATE OR REPLACE FUNCTION delete_resource(
    p_project text, p_kind text, p_cluster text, p_namespace text, p_name text, p_uid uuid, p_actor text
) RETURNS resource LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_deleted resource;
    u runs;
    s resources;
BEGIN
    IF p_kind = 'Run' THEN
        DELETE FROM runs WHERE (name, project, uid) = (p_name, p_project, p_uid) RETURNING * INTO u;
        IF u.phase IN ('Queued', 'Running') THEN
            RAISE object_in_use USING MESSAGE = format('run %s has not ended; cancel it first', p_name);
        END IF;
        IF EXISTS (SELECT FROM children WHERE (parent, run) = (u.parent, u.id)) THEN
            RAISE object_in_use USING MESSAGE = format('the rollout of run %s has not counted it yet; try again', p_name);
        END IF;
        PERFORM forget_runs(ARRAY[u.id]);
        v_deleted := resource_of(u);
    ELSE
        DELETE FROM resources WHERE (project, kind, cluster, namespace, name, uid) = (p_project, p_kind, p_cluster, p_namespace, p_name, p_uid)
        RETURNING * INTO s;
        v_deleted := resource_of(s);
    END IF;
    IF v_deleted.uid IS NULL THEN
        RETURN NULL;
    END IF;

    CASE p_kind
    WHEN 'Machine' THEN
        v_changes := expel_machine(v_revision, p_uid);
        DELETE FROM troubles WHERE (project, subject) = (p_project, 'machine/' || p_name);
    WHEN 'Job' THEN
        PERFORM set_schedule(p_project, p_name, '', NULL);
        v_changes := cancel_waiting_runs(p_project, v_revision, p_name, NULL);
        DELETE FROM troubles WHERE project = p_project AND starts_with(subject || '/', 'job/' || p_name || '/');
    WHEN 'AlertRule' THEN
        DELETE FROM outbox WHERE (project, rule) = (p_project, p_name);
        IF NOT EXISTS (SELECT FROM resources WHERE (project, kind) = (p_project, 'AlertRule')) THEN
            DELETE FROM alert_cursors WHERE project = p_project;
            DELETE FROM troubles WHERE project = p_project;
        END IF;
    WHEN 'RemediationPolicy', 'Dependency', 'Module', 'Gate' THEN
        PERFORM stir_architectures(p_project, v_deleted);
    WHEN 'Secret' THEN
        DELETE FROM secrets WHERE (project, name) = (p_project, p_name);
    WHEN 'Cluster' THEN
        IF EXISTS (SELECT FROM resources WHERE project = p_project AND location = p_name) THEN
            RAISE object_in_use USING MESSAGE = format('cluster %s still has machines or objects; delete them first', p_name);
        END IF;
        DELETE FROM operators WHERE (project, cluster) = (p_project, p_name);
    WHEN 'Project' THEN
        IF p_name = 'default' THEN
            RAISE object_in_use USING MESSAGE = 'the default project cannot be deleted';
        END IF;
        UPDATE projects SET deleted = true WHERE name = p_name;
        IF EXISTS (SELECT FROM resources WHERE project = p_name) OR EXISTS (SELECT FROM runs WHERE project || '' = p_name) THEN
            RAISE object_in_use USING MESSAGE = format('project %s still has resources; delete them first', p_name);
        END IF;
        UPDATE tokens SET revoked_at = now() WHERE project = p_name AND revoked_at IS NULL;
        DELETE FROM join_tokens WHERE project = p_name;
    ELSE
    END CASE;

    v_deleted.revision := v_revision;
    PERFORM append_feed(p_project, ROW('DELETED', v_deleted, NULL, NULL)::change || v_changes);
    INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'delete', ARRAY[target_of(v_deleted)]);
    RETURN v_deleted;
END $$;
