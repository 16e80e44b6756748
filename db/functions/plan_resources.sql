-- Compares each item with what is stored. An apply with no revision is a conflict if the resource has been edited since the
-- last apply: the caller must then merge.
CREATE OR REPLACE FUNCTION plan_resources(p_project text, p_revision bigint, p_items apply_item[]) RETURNS planned_item[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(
            i.call, o.outcome, CASE WHEN o.outcome IN ('created', 'updated') THEN p_revision ELSE coalesce(old.revision, 0) END,
            ROW(CASE o.outcome WHEN 'created' THEN 'ADDED' ELSE 'MODIFIED' END,
                ROW(i.kind, i.cluster, i.namespace, i.name, coalesce(old.uid, i.uid), i.labels,
                    coalesce(old.generation + (old.spec <> i.spec)::integer, 1), p_revision, coalesce(old.created_at, now()), i.spec,
                    coalesce(i.new_status, old.status, i.first_status), coalesce(old.location, i.cluster), coalesce(i.scope, old.scope))::resource,
                nullif(old.labels, i.labels), CASE WHEN old.scope <> i.scope THEN old.scope END)::change,
            NULL, NULL,
            CASE WHEN i.mode = 'apply' OR old.uid IS NULL THEN i.applied_labels ELSE coalesce(old.applied_labels, old.labels) END,
            CASE WHEN i.mode = 'apply' OR old.uid IS NULL THEN i.applied_spec ELSE coalesce(old.applied_spec, old.spec) END,
            i.unplaced, o.outcome = 'unchanged' AND i.mode = 'apply' AND i.revision <> 0,
            CASE WHEN old.spec IS DISTINCT FROM i.spec OR NOT i.hook_needs_new_spec THEN i.hook END, i.hook_argument, i.note)::planned_item
        FROM unnest(p_items) WITH ORDINALITY i
        LEFT JOIN LATERAL (
            SELECT * FROM resources s WHERE (s.project, s.kind, s.cluster, s.namespace, s.name) = (p_project, i.kind, i.cluster, i.namespace, i.name)
            OFFSET 0) old ON true,
        LATERAL (SELECT CASE
            WHEN i.seen_generation <> coalesce(old.generation, 0) OR i.seen_labels <> old.labels THEN 'stale'
            WHEN old.uid IS NULL THEN CASE WHEN i.must_exist THEN 'missing' ELSE 'created' END
            WHEN i.confined_to NOT IN ('', old.scope) THEN 'forbidden'
            WHEN i.mode = 'create' THEN 'unchanged'
            WHEN i.revision NOT IN (0, old.revision) THEN 'conflict'
            WHEN i.mode = 'apply' AND i.revision = 0 AND old.applied_spec IS NOT NULL THEN 'conflict'
            WHEN old.spec = i.spec AND old.labels = i.labels THEN 'unchanged'
            WHEN old.status <> i.status_seen THEN 'stale'
            ELSE 'updated' END AS outcome OFFSET 0) o
        ORDER BY i.ordinality);
END $$;
