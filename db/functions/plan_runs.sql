-- As `plan_resources`, for runs. Only a run's labels can change.
CREATE OR REPLACE FUNCTION plan_runs(p_project text, p_revision bigint, p_runs run_item[], p_notes note[]) RETURNS planned_item[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(
            i.call, o.outcome, CASE WHEN o.outcome IN ('created', 'updated') THEN p_revision ELSE coalesce(old.revision, 0) END,
            ROW(CASE o.outcome WHEN 'created' THEN 'ADDED' ELSE 'MODIFIED' END,
                ROW('Run', '', '', i.name, coalesce(old.uid, i.uid), i.labels, 1, p_revision, coalesce(old.created_at, now()), i.spec,
                    coalesce(old.status, concat('{"phase":"Queued"', ',"steps":' || p_notes[i.note].steps,
                                                origin_json(p_notes[i.note].started_by, p_notes[i.note].parameters, p_notes[i.note].overrides),
                                                ',"attempts":[]}')),
                    coalesce(old.cluster, ''), i.scope)::resource,
                nullif(old.labels, i.labels), NULL)::change,
            i.lane, i.lost_after_ms, NULL, NULL, NULL, NULL, NULL, NULL, i.note)::planned_item
        FROM unnest(p_runs) WITH ORDINALITY i
        LEFT JOIN LATERAL (
            SELECT uid, labels, revision, created_at, spec, (resource_of(u)).status, cluster, scope FROM runs u
            WHERE (u.name, u.project) = (i.name, p_project) OFFSET 0) old ON true,
        LATERAL (SELECT CASE
            WHEN i.seen_generation <> (old.uid IS NOT NULL)::integer OR i.seen_labels <> old.labels THEN 'stale'
            WHEN old.uid IS NULL THEN CASE WHEN i.must_exist THEN 'missing' ELSE 'created' END
            WHEN i.confined_to NOT IN ('', old.scope) THEN 'forbidden'
            WHEN i.mode = 'create' THEN 'unchanged'
            WHEN i.revision NOT IN (0, old.revision) THEN 'conflict'
            WHEN old.spec <> i.spec THEN 'immutable'
            WHEN old.labels = i.labels THEN 'unchanged'
            ELSE 'updated' END AS outcome OFFSET 0) o
        ORDER BY i.ordinality);
END $$;
