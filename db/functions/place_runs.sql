-- Offers runs to sessions. Control chose these by their Machines at `p_revisions`; if one of those has moved,
-- nothing is placed, and the rows name the sessions concerned and have no run.
--
-- Each claim looks at no row that was due before its floor. While an old snapshot is held, those are all dead, and many.
CREATE OR REPLACE FUNCTION place_runs(
    p_claims claim[], p_floors timestamptz[], p_sessions bigint[], p_revisions bigint[], p_offer_ms bigint, p_log_bytes bigint)
RETURNS TABLE (session bigint, lane uuid, due timestamptz, run bigint, attempt integer, token bigint, name text, spec text,
               traceparent text, job text)
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    c claim;
    v_room bigint;
    v_floor timestamptz;
BEGIN
    RETURN QUERY
    SELECT s.session, NULL::uuid, NULL::timestamptz, NULL::bigint, NULL::integer, NULL::bigint, NULL::text, NULL::text, NULL::text, NULL::text
    FROM unnest(p_sessions, p_revisions) s (session, revision) LEFT JOIN LATERAL worker_of(s.session) w ON true
    WHERE w.revision IS DISTINCT FROM s.revision;
    IF FOUND THEN
        RETURN;
    END IF;

    -- An offer is no promise: if a crash loses it, its run is still queued and its start is refused. A start is recorded
    -- by a later commit, which waits for the disk and any standby, and so for this one too.
    PERFORM set_config('synchronous_commit', 'off', true);

    FOR i IN 1..cardinality(p_claims) LOOP
        c := p_claims[i];
        v_floor := coalesce(p_floors[i], '-infinity');
        v_room := cardinality(c.sessions);
        IF c.key IS NOT NULL THEN
            -- Replicas take turns. It is one lock for all keys, so that no order of them can deadlock.
            PERFORM pg_advisory_xact_lock(8031453519459477350);
            v_room := least(v_room, c.key_limit - key_holders(c.project, c.key));
            CONTINUE WHEN v_room <= 0;
        END IF;
        RETURN QUERY
        WITH taken AS (
            DELETE FROM queue WHERE ctid = ANY(ARRAY(
                SELECT q.ctid FROM queue q WHERE q.lane = c.lane AND q.due BETWEEN v_floor AND now()
                ORDER BY q.due, q.run LIMIT v_room FOR UPDATE SKIP LOCKED))
            RETURNING queue.due, queue.run
        ), offers AS MATERIALIZED (
            SELECT t.*, r.attempt + 1 AS attempt, random_tag() AS token, r.name, r.spec, r.traceparent, r.project, r.lost_after_ms,
                   r.labels ->> 'outrigger.dev/job' AS job, r.started_by, r.summary, m.uid AS machine, m.name AS machine_name, m.cluster,
                   CASE WHEN r.attempt = 0 AND r.deadline < now() THEN 'Skipped' END AS outcome
            FROM (SELECT k.*, c.sessions[row_number() OVER (ORDER BY k.due, k.run)] AS session FROM taken k) t
            -- A session that closed just now leaves these null, and the call fails rather than lose the run.
            LEFT JOIN LATERAL (SELECT * FROM machines WHERE machines.session = t.session OFFSET 0) m ON true,
            LATERAL (SELECT * FROM runs WHERE id = t.run OFFSET 0) r
        ), leased AS (
            INSERT INTO leases (run, token, session, machine, lost_after_ms, expires_at, attempt, project, machine_name, cluster,
                                log_bytes, key, outcome)
            SELECT o.run, o.token, o.session, o.machine, o.lost_after_ms, now() + p_offer_ms * interval '1 ms', o.attempt, o.project,
                   o.machine_name, o.cluster, p_log_bytes, c.key, o.outcome FROM offers o
        ), audited AS (
            INSERT INTO audit (project, actor, action, targets, detail)
            SELECT c.project, o.started_by, 'run',
                   array_agg('run/' || o.name) || array_remove(ARRAY['job/' || o.job, 'machine/' || o.machine_name], NULL), o.summary
            FROM offers o WHERE o.outcome IS NULL AND o.summary IS NOT NULL AND o.started_by IS NOT NULL
            GROUP BY o.started_by, o.job, o.machine_name, o.summary
        )
        SELECT o.session, c.lane, o.due, o.run, o.attempt, o.token, o.name, o.spec, o.traceparent, o.job FROM offers o WHERE o.outcome IS NULL;
    END LOOP;
END $$;
