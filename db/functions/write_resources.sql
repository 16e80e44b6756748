-- Stores what `plan_resources` has planned, and calls the hooks. Gives the changes that follow from those of the plan.
CREATE OR REPLACE FUNCTION write_resources(p_project text, p_revision bigint, p_plan planned_item[]) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
    p planned_item;
BEGIN
    INSERT INTO resources (project, kind, cluster, namespace, name, uid, labels, generation, revision, created_at, spec, status, location,
                           scope, applied_labels, applied_spec, unplaced)
    SELECT p_project, ((change).resource).*, applied_labels, applied_spec, unplaced FROM unnest(p_plan) WHERE outcome <> 'unchanged'
    ON CONFLICT (project, kind, cluster, namespace, name) DO UPDATE
    SET labels = excluded.labels, spec = excluded.spec, status = excluded.status, scope = excluded.scope,
        generation = excluded.generation, revision = p_revision,
        applied_labels = excluded.applied_labels, applied_spec = excluded.applied_spec, unplaced = excluded.unplaced;
    v_changes := use_clusters(p_project, p_revision, ARRAY(
        SELECT DISTINCT ((change).resource).cluster FROM unnest(p_plan) WHERE outcome <> 'unchanged' AND ((change).resource).cluster <> ''));

    FOREACH p IN ARRAY p_plan LOOP
        IF p.is_reapplied THEN
            UPDATE resources SET applied_labels = p.applied_labels, applied_spec = p.applied_spec
            WHERE (project, kind, cluster, namespace, name)
                = (p_project, ((p.change).resource).kind, ((p.change).resource).cluster, ((p.change).resource).namespace, ((p.change).resource).name)
              AND (applied_labels, applied_spec) IS DISTINCT FROM (p.applied_labels, p.applied_spec);
        ELSIF p.outcome <> 'unchanged' AND p.hook IS NOT NULL THEN
            v_changes := v_changes || call_hook(p.hook, p_project, p_revision, p.change, p.hook_argument);
        END IF;
    END LOOP;
    RETURN v_changes;
END $$;
