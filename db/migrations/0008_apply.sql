-- Applying and deleting resources of every kind.

-- `call` numbers the request that the item came in, from 1: a request is stored whole or not at all.
-- `mode` is 'put', 'create' (an existing one is left as it is) or 'update'. `revision` is 0 or must be current.
-- `confined_to` is the cluster of the caller's token, if it has one. `timing` is as in `schedules`.
CREATE TYPE apply_item AS (
    call integer, mode text, kind text, cluster text, namespace text, name text, uid uuid, labels jsonb, spec text,
    revision bigint, scope text, confined_to text, lane uuid, lost_after_ms bigint, timing text
);

CREATE TYPE planned_item AS (call integer, outcome text, lane uuid, lost_after_ms bigint, timing text, has_new_spec boolean, change change);

-- No two items may have one key. An outcome is created, updated or unchanged; or, if it fails its request,
-- conflict, missing, immutable or forbidden.
CREATE FUNCTION apply_resources(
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
               nullif(old.labels, i.labels), NULL)::change)::planned_item ORDER BY i.ordinality)
               FILTER (WHERE o.outcome IN ('created', 'updated')),
           array_agg(o.outcome ORDER BY i.ordinality),
           array_agg(CASE o.outcome WHEN 'created' THEN v_revision WHEN 'updated' THEN v_revision ELSE coalesce(old.revision, 0) END ORDER BY i.ordinality),
           array_agg(i.call) FILTER (WHERE o.outcome NOT IN ('created', 'updated', 'unchanged')),
           bool_or(i.kind = 'Run' AND o.outcome = 'created'), bool_or(i.kind <> 'Run' OR o.outcome = 'updated')
    INTO v_plan, outcomes, revisions, v_failed, v_new_runs, v_others
    FROM unnest(p_items) WITH ORDINALITY i
    LEFT JOIN LATERAL (
        SELECT uid, labels, generation, revision, created_at, spec, status, location, scope FROM resources s
        WHERE i.kind <> 'Run' AND (s.project, s.kind, s.cluster, s.namespace, s.name) = (p_project, i.kind, i.cluster, i.namespace, i.name)
        UNION ALL
        SELECT uid, labels, 1, revision, created_at, spec, (resource_of(u)).status, coalesce(cluster, ''), scope FROM runs u
        WHERE i.kind = 'Run' AND (u.name, u.project) = (i.name, p_project)
        OFFSET 0
    ) old ON true,
    LATERAL (SELECT CASE
        WHEN old.uid IS NULL THEN CASE i.mode WHEN 'update' THEN 'missing' ELSE 'created' END
        WHEN i.confined_to NOT IN ('', old.scope) THEN 'forbidden'
        WHEN i.mode = 'create' THEN 'unchanged'
        WHEN i.revision NOT IN (0, old.revision) THEN 'conflict'
        WHEN old.spec = i.spec AND old.labels = i.labels THEN 'unchanged'
        WHEN i.kind = 'Run' AND old.spec <> i.spec THEN 'immutable'
        ELSE 'updated' END AS outcome OFFSET 0) o;

    IF v_failed IS NOT NULL THEN
        v_plan := (SELECT array_agg(p) FROM unnest(v_plan) p WHERE p.call <> ALL(v_failed));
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
        SELECT p_project, (c.resource).* FROM unnest(v_changes) c WHERE (c.resource).kind <> 'Run'
        ON CONFLICT (project, kind, cluster, namespace, name) DO UPDATE
        SET labels = excluded.labels, spec = excluded.spec, status = excluded.status, scope = excluded.scope,
            generation = excluded.generation, revision = v_revision;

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
                UPDATE outbox SET next_at = now() WHERE (project, rule) = (p_project, planned.name) AND next_at > now() + interval '30 seconds';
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

-- Stores a secret's value, and says whether its Secret had to be made. The feed gets only the time.
CREATE FUNCTION set_secret(p_project text, p_name text, p_key text, p_ciphertext bytea, p_actor text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_status text := format('{"updatedAt":"%s"}', rfc3339(clock_timestamp()));
    v_changes change[] := set_status(p_project, v_revision, 'Secret', p_name, v_status);
    v_new boolean := cardinality(v_changes) = 0;
BEGIN
    IF v_new THEN
        INSERT INTO resources AS r
        VALUES (p_project, 'Secret', '', '', p_name, gen_random_uuid(), '{}', 1, v_revision, now(), '{}', v_status, '', '')
        RETURNING ARRAY[ROW('ADDED', resource_of(r), NULL, NULL)::change] INTO v_changes;
    END IF;
    INSERT INTO secrets VALUES (p_project, p_name, p_key, p_ciphertext)
    ON CONFLICT (project, name) DO UPDATE SET key = p_key, ciphertext = p_ciphertext;
    PERFORM append_feed(p_project, v_changes);
    INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'set', ARRAY['secret/' || p_name]);
    RETURN v_new;
END $$;

-- How the audit log names a resource.
CREATE FUNCTION target_of(r resource) RETURNS text LANGUAGE sql STABLE
    RETURN concat_ws('/', lower(r.kind), nullif(r.cluster, ''), nullif(r.namespace, ''), r.name);

-- Deletes the resource that has this key and uid, and gives it as it was. Gives null if there is none.
CREATE FUNCTION delete_resource(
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

-- Deletes what goes with runs that are deleted. A lease that outlived its run lets go of its concurrency key.
CREATE FUNCTION forget_runs(p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM logs WHERE run = ANY(p_runs);
    DELETE FROM leases WHERE run = ANY(p_runs);
    DELETE FROM scheduled_runs WHERE run = ANY(p_runs);
END $$;

-- Deletes runs that have ended.
CREATE FUNCTION prune_runs(p_project text, p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    u runs;
BEGIN
    FOR u IN DELETE FROM runs WHERE id = ANY(p_runs) RETURNING * LOOP
        u.revision := v_revision;
        v_changes := v_changes || ROW('DELETED', resource_of(u), NULL, NULL)::change;
    END LOOP;
    PERFORM forget_runs(p_runs);
    PERFORM append_feed(p_project, v_changes);
END $$;
