-- 'put' is an apply, which is remembered. With no revision, it is a conflict if the resource has been edited since the last:
-- the caller must then merge. 'replace' and 'update' are such edits.
--
-- No two items may have one key. An outcome is created, updated or unchanged; or, if it fails its request,
-- conflict, missing, immutable or forbidden.
CREATE OR REPLACE FUNCTION apply_resources(
    p_project text, p_items apply_item[], p_actors text[], p_traceparents text[], p_dry_run boolean,
    OUT outcomes text[], OUT revisions bigint[], OUT at timestamptz
) LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_plan planned_item[];
    v_failed integer[];
    v_changes change[];
    v_new_runs boolean;
    v_others boolean;
    planned record;
BEGIN
    at := now();
    SELECT array_agg(ROW(i.call, o.outcome, i.lane, i.lost_after_ms, i.timing, old.spec IS DISTINCT FROM i.spec, ROW(
               CASE o.outcome WHEN 'created' THEN 'ADDED' ELSE 'MODIFIED' END,
               ROW(i.kind, i.cluster, i.namespace, i.name, coalesce(old.uid, i.uid), i.labels,
                   coalesce(old.generation + (old.spec <> i.spec)::integer, 1), v_revision, coalesce(old.created_at, at), i.spec,
                   coalesce(CASE WHEN i.kind = 'Job' AND i.timing IS NULL THEN '{}' END,
                            CASE WHEN i.kind = 'Cluster' AND coalesce(old.status, '{}') = '{}' AND i.spec LIKE '%"mirror":[%'
                                 THEN '{"phase":"Pending","reason":"no operator has reported; see `outrigger operator manifests --help`"}'
                                 WHEN i.kind = 'Cluster' AND old.spec <> i.spec
                                 THEN regexp_replace(old.status, '^\{"phase":"Ready"', '{"phase":"Syncing"') END,
                            old.status, CASE i.kind WHEN 'Run' THEN '{"phase":"Queued","attempts":[]}'
                                                    WHEN 'Architecture' THEN '{"phase":"Pending"}'
                                                    WHEN 'Provider' THEN '{"phase":"Pending","nodes":0,"reason":"no node that is online matches its placement"}'
                                                    ELSE '{}' END),
                   coalesce(old.location, i.cluster), CASE i.kind WHEN 'Machine' THEN old.scope ELSE i.scope END)::resource,
               nullif(old.labels, i.labels), CASE WHEN i.kind IN ('Job', 'Provider') THEN nullif(old.scope, i.scope) END)::change,
               a.labels, a.spec, i.unplaced)::planned_item ORDER BY i.ordinality)
               FILTER (WHERE o.outcome IN ('created', 'updated')),
           array_agg(o.outcome ORDER BY i.ordinality),
           array_agg(CASE o.outcome WHEN 'created' THEN v_revision WHEN 'updated' THEN v_revision ELSE coalesce(old.revision, 0) END ORDER BY i.ordinality),
           array_agg(i.call) FILTER (WHERE o.outcome NOT IN ('created', 'updated', 'unchanged')),
           bool_or(i.kind = 'Run' AND o.outcome = 'created'), bool_or(i.kind <> 'Run' OR o.outcome = 'updated')
    INTO v_plan, outcomes, revisions, v_failed, v_new_runs, v_others
    FROM unnest(p_items) WITH ORDINALITY i
    LEFT JOIN LATERAL (
        SELECT uid, labels, generation, revision, created_at, spec, status, location, scope, applied_labels, applied_spec FROM resources s
        WHERE i.kind <> 'Run' AND (s.project, s.kind, s.cluster, s.namespace, s.name) = (p_project, i.kind, i.cluster, i.namespace, i.name)
        UNION ALL
        SELECT uid, labels, 1, revision, created_at, spec, (resource_of(u)).status, coalesce(cluster, ''), scope, NULL, NULL FROM runs u
        WHERE i.kind = 'Run' AND (u.name, u.project) = (i.name, p_project)
        OFFSET 0
    ) old ON true,
    LATERAL (SELECT
        CASE WHEN i.mode = 'put' OR old.uid IS NULL THEN i.applied_labels ELSE coalesce(old.applied_labels, old.labels) END AS labels,
        CASE WHEN i.mode = 'put' OR old.uid IS NULL THEN i.applied_spec ELSE coalesce(old.applied_spec, old.spec) END AS spec) a,
    LATERAL (SELECT CASE
        WHEN old.uid IS NULL THEN CASE WHEN i.mode = 'update' OR i.kind = 'Machine' THEN 'missing' ELSE 'created' END
        WHEN i.confined_to NOT IN ('', old.scope) THEN 'forbidden'
        WHEN i.mode = 'create' THEN 'unchanged'
        WHEN i.revision NOT IN (0, old.revision) THEN 'conflict'
        WHEN i.mode = 'put' AND i.revision = 0 AND old.applied_spec IS NOT NULL THEN 'conflict'
        WHEN old.spec = i.spec AND old.labels = i.labels THEN 'unchanged'
        WHEN i.kind = 'Run' AND old.spec <> i.spec THEN 'immutable'
        ELSE 'updated' END AS outcome OFFSET 0) o;

    IF v_failed IS NOT NULL THEN
        v_plan := (SELECT array_agg(p) FROM unnest(v_plan) p WHERE p.call <> ALL(v_failed));
    END IF;
    -- An apply that changes nothing may still name other fields than the last did.
    IF NOT p_dry_run AND 'unchanged' = ANY(outcomes) THEN
        FOR planned IN SELECT i.* FROM unnest(p_items) WITH ORDINALITY i
                       WHERE outcomes[i.ordinality] = 'unchanged' AND i.mode = 'put' AND i.revision <> 0 AND i.kind <> 'Run'
                         AND i.call <> ALL(coalesce(v_failed, '{}')) LOOP
            UPDATE resources SET applied_labels = planned.applied_labels, applied_spec = planned.applied_spec
            WHERE (project, kind, cluster, namespace, name) = (p_project, planned.kind, planned.cluster, planned.namespace, planned.name)
              AND (applied_labels, applied_spec) IS DISTINCT FROM (planned.applied_labels, planned.applied_spec);
        END LOOP;
    END IF;
    IF p_dry_run OR v_plan IS NULL THEN
        RETURN;
    END IF;
    v_changes := ARRAY(SELECT p.change FROM unnest(v_plan) p);

    IF v_new_runs THEN
        WITH made AS (
            INSERT INTO runs (uid, lane, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope, traceparent)
            SELECT (n).uid, lane, v_revision, at, at, lost_after_ms, p_project, (n).name, (n).labels, (n).spec, (n).scope,
                   nullif(p_traceparents[call], '')
            FROM (SELECT p.call, p.lane, p.lost_after_ms, (p.change).resource n FROM unnest(v_plan) p WHERE p.outcome = 'created' OFFSET 0) p
            WHERE (n).kind = 'Run'
            RETURNING lane, due, id, scope, labels ->> 'outrigger.dev/job' AS job
        ), parents AS (
            INSERT INTO rollouts (run) SELECT id FROM made WHERE lane IS NULL
        ), by_hand AS (
            INSERT INTO scheduled_runs (run, project, job)
            SELECT id, p_project, m.job
            FROM made m, LATERAL (
                SELECT scope FROM resources s WHERE (s.project, s.kind, s.cluster, s.namespace, s.name) = (p_project, 'Job', '', '', m.job) OFFSET 0) s
            WHERE m.job IS NOT NULL AND s.scope = m.scope
        )
        INSERT INTO queue SELECT lane, due, id FROM made WHERE lane IS NOT NULL;
    END IF;

    IF v_others THEN
        INSERT INTO resources
        SELECT p_project, ((p.change).resource).*, NULL, p.applied_labels, p.applied_spec, p.unplaced
        FROM unnest(v_plan) p WHERE ((p.change).resource).kind <> 'Run'
        ON CONFLICT (project, kind, cluster, namespace, name) DO UPDATE
        SET labels = excluded.labels, spec = excluded.spec, status = excluded.status, scope = excluded.scope,
            generation = excluded.generation, revision = v_revision,
            applied_labels = excluded.applied_labels, applied_spec = excluded.applied_spec, unplaced = excluded.unplaced;

        FOR planned IN SELECT p.outcome, p.timing, ((p.change).resource).* FROM unnest(v_plan) p
                       WHERE ((p.change).resource).kind IN ('Job', 'AlertRule')
                          OR (((p.change).resource).kind, p.outcome) IN (('Run', 'updated'), ('Project', 'created')) LOOP
            CASE planned.kind
            WHEN 'Project' THEN
                PERFORM open_project(planned.name);
            WHEN 'Run' THEN
                UPDATE runs SET labels = planned.labels, revision = v_revision WHERE (name, project) = (planned.name, p_project);
            WHEN 'Job' THEN
                PERFORM set_schedule(p_project, planned.name, planned.scope, planned.timing);
            WHEN 'AlertRule' THEN
                INSERT INTO alert_cursors SELECT name, revision, tag FROM projects WHERE name = p_project ON CONFLICT DO NOTHING;
                UPDATE outbox SET next_at = now() WHERE NOT claimed AND (project, rule) = (p_project, planned.name) AND next_at > now() + interval '30 seconds';
            END CASE;
        END LOOP;

        -- A change of labels alone keeps the generation, and stirs nothing.
        PERFORM stir_architectures(p_project, (p.change).resource) FROM unnest(v_plan) p
        WHERE ((p.change).resource).kind IN ('Architecture', 'RemediationPolicy', 'Dependency', 'Module', 'Gate') AND p.has_new_spec;

        v_changes := use_clusters(p_project, v_revision, ARRAY(
            SELECT DISTINCT (c.resource).cluster FROM unnest(v_changes) c WHERE (c.resource).cluster <> '')) || v_changes;
    END IF;

    PERFORM append_feed(p_project, v_changes);
    INSERT INTO audit (project, actor, action, targets)
    SELECT p_project, p_actors[call], 'apply', array_agg(target_of((p.change).resource))
    FROM unnest(v_plan) p GROUP BY call ORDER BY call;
END $$;
