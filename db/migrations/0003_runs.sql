-- Runs: their history, the queue, the leases and the logs.
--
-- A run that has not ended is in exactly one place: in `queue`, in `leases`, in `rollouts`, or held in `children` or
-- `scheduled_runs`. A lease can outlive a run that was cancelled while its machine was away.
--
-- The functions here never join a batch to a table. They look rows up one by one (LATERAL ... OFFSET 0) and write
-- them by `= ANY(ids)`. These tables swing between empty and full, and a join planned while one was empty scans it.

CREATE TABLE runs (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    uid           uuid NOT NULL,
    -- Runs of one lane have the same project, priority and needs, so any worker that fits one fits all.
    -- A rollout's parent has none.
    lane          uuid,
    revision      bigint NOT NULL,
    created_at    timestamptz NOT NULL,
    due           timestamptz NOT NULL,
    lost_after_ms bigint NOT NULL,
    project       text COLLATE "C" NOT NULL,
    name          text COLLATE "C" NOT NULL,
    labels        jsonb NOT NULL,
    spec          text NOT NULL,
    scope         text NOT NULL,
    -- The call that made it, if that was in a trace.
    traceparent   text,
    parent        bigint,
    scheduled_at  timestamptz,
    -- Its first attempt may not start after this.
    deadline      timestamptz,
    late          boolean NOT NULL DEFAULT false,
    -- A parent's counts, as JSON.
    progress      text,
    phase         text NOT NULL DEFAULT 'Queued',
    reason        text,
    exit_code     integer,
    finished_at   timestamptz,
    -- How many attempts have started.
    attempt       integer NOT NULL DEFAULT 0,
    -- The current attempt. All are null before the first, and between two.
    token         bigint,
    machine       text,
    cluster       text,
    started_at    timestamptz,
    -- The attempts before it, as JSON objects with commas between them.
    earlier       text,
    UNIQUE (name, project)
) WITH (fillfactor = 70);
-- The expression keeps the planner from using this index for any query but a list, and scanning a whole project.
CREATE INDEX runs_by_age ON runs ((project || ''), id);
CREATE INDEX runs_by_parent ON runs (parent, id) WHERE parent IS NOT NULL;
CREATE INDEX runs_by_job ON runs ((labels ->> 'outrigger.dev/job'), id) WHERE labels ->> 'outrigger.dev/job' IS NOT NULL;
CALL compress_cheaply('runs', 'spec');

CREATE TABLE queue (
    lane uuid NOT NULL,
    due  timestamptz NOT NULL,
    run  bigint NOT NULL,
    PRIMARY KEY (lane, due, run)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

CREATE TABLE leases (
    run           bigint PRIMARY KEY,
    token         bigint NOT NULL,
    session       bigint NOT NULL,
    machine       uuid NOT NULL,
    lost_after_ms bigint NOT NULL,
    expires_at    timestamptz NOT NULL,
    attempt       integer NOT NULL,
    -- Until then the run is only offered, and can go back to the queue at no cost.
    started       boolean NOT NULL DEFAULT false,
    project       text NOT NULL,
    machine_name  text NOT NULL,
    cluster       text NOT NULL,
    log_bytes     bigint NOT NULL,
    -- The concurrency key that it holds.
    key           text,
    -- Why the worker is to stop it, and since when.
    stop          text,
    stop_at       timestamptz,
    -- How it ended. Control decides what follows from that.
    outcome       text,
    exit_code     integer,
    reason        text
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX leases_by_machine ON leases (machine);
CREATE INDEX leases_by_key ON leases (project, key) WHERE key IS NOT NULL;

-- A chunk is keyed by the offset of its end. Output that is sent again may then be cut up in any other way: a chunk that
-- meets a stored one adds nothing, and in this order no chunk begins after the end of the one before it.
CREATE TABLE logs (
    run     bigint NOT NULL,
    attempt integer NOT NULL,
    through bigint NOT NULL,
    stream  integer NOT NULL,
    data    bytea NOT NULL,
    PRIMARY KEY (run, attempt, through)
);
CALL compress_cheaply('logs', 'data');

-- In these two, a null value drops its field: `||` gives null, and concat skips that.
CREATE FUNCTION attempt_json(r runs) RETURNS text LANGUAGE sql STABLE
    RETURN CASE WHEN r.started_at IS NOT NULL THEN concat(
        '{"number":', r.attempt, ',"machine":"', r.machine, '","phase":"', r.phase, '"',
        ',"reason":' || to_json(r.reason), ',"exitCode":' || r.exit_code,
        ',"startedAt":"', rfc3339(r.started_at), '"', ',"finishedAt":"' || rfc3339(r.finished_at) || '"', '}') END;

CREATE FUNCTION resource_of(r runs) RETURNS resource LANGUAGE sql STABLE
    RETURN ROW('Run', '', '', r.name, r.uid, r.labels, 1, r.revision, r.created_at, r.spec,
        concat('{"phase":"', r.phase, '"', ',"reason":' || to_json(r.reason), ',"exitCode":' || r.exit_code,
               ',"machine":"' || r.machine || '"', ',"finishedAt":"' || rfc3339(r.finished_at) || '"',
               ',"scheduledAt":"' || rfc3339(r.scheduled_at) || '"', CASE WHEN r.late THEN ',"late":true' END,
               ',"rollout":' || r.progress, ',"attempts":[', concat_ws(',', r.earlier, attempt_json(r)), ']}'),
        coalesce(r.cluster, ''), r.scope)::resource;

-- The lanes that have a run due, each with its first. `spec` is left out for the lanes that the caller knows.
CREATE FUNCTION survey_queue(p_known uuid[])
RETURNS TABLE (lane uuid, due timestamptz, project text, spec text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE heads AS (
        (SELECT q.* FROM queue q ORDER BY q.lane, q.due LIMIT 1)
        UNION ALL
        SELECT n.* FROM heads h, LATERAL (SELECT * FROM queue q WHERE q.lane > h.lane ORDER BY q.lane, q.due LIMIT 1) n
    )
    SELECT h.lane, h.due, r.project, r.spec
    FROM heads h LEFT JOIN LATERAL (
        SELECT r.project, r.spec FROM runs r WHERE h.lane NOT IN (SELECT unnest(p_known)) AND r.id = h.run OFFSET 0
    ) r ON true
    WHERE h.due <= now();
END $$;

CREATE TYPE fence AS (session bigint, run bigint, attempt integer, token bigint);
CREATE TYPE output AS (fence fence, "offset" bigint, stream integer, data bytea);
CREATE TYPE ending AS (fence fence, outcome text, exit_code integer, reason text);

-- The lease that a fence holds, if it does.
CREATE FUNCTION lease_of(p_project text, f fence) RETURNS SETOF leases LANGUAGE sql STABLE AS $$
    SELECT * FROM (SELECT * FROM leases WHERE run = f.run OFFSET 0) l
    WHERE (l.token, l.attempt, l.session, l.project) = (f.token, f.attempt, f.session, p_project) AND l.outcome IS NULL
$$;

-- Records what workers of one project report. Each part is fenced, and can be repeated.
-- A verdict is null if the attempt does not hold the lease, empty if it is accepted, and else the reason to stop.
-- `awaited` says whether some other run may be waiting for one that has ended.
CREATE FUNCTION record_reports(
    p_project text, p_starts fence[], p_renewals fence[], p_output output[], p_ends ending[],
    OUT starts text[], OUT renewals text[], OUT ends text[], OUT awaited boolean
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp SET enable_seqscan = off
  SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_revision bigint;
    v_changes change[] := '{}';
    v_held bigint[];
    v_runs bigint[];
    v_tokens bigint[];
    v_machines text[];
    v_clusters text[];
    v_end ending;
    v_others ending[];
BEGIN
    IF cardinality(p_starts) + cardinality(p_renewals) + cardinality(p_ends) > 0 THEN
        v_revision := next_revision(p_project);
    END IF;

    IF cardinality(p_starts) > 0 THEN
        SELECT array_agg(CASE WHEN l.run IS NOT NULL THEN coalesce(l.stop, '') END ORDER BY i), array_agg(l.run)
        INTO starts, v_held
        FROM (SELECT unnest(p_starts) f, generate_subscripts(p_starts, 1) i) s LEFT JOIN LATERAL lease_of(p_project, f) l ON true;

        WITH begun AS (
            UPDATE leases SET started = true, expires_at = now() + lost_after_ms * interval '1 ms'
            WHERE run = ANY(v_held) AND NOT started RETURNING *
        )
        SELECT array_agg(run), array_agg(token), array_agg(machine_name), array_agg(cluster)
        INTO v_runs, v_tokens, v_machines, v_clusters FROM begun;

        WITH running AS (
            UPDATE runs r SET phase = 'Running', reason = NULL, attempt = attempt + 1, started_at = clock_timestamp(),
                revision = v_revision, token = v_tokens[array_position(v_runs, id)],
                machine = v_machines[array_position(v_runs, id)], cluster = v_clusters[array_position(v_runs, id)]
            WHERE id = ANY(v_runs) RETURNING ROW('MODIFIED', resource_of(r), NULL, '')::change AS change
        )
        SELECT ARRAY(SELECT change FROM running) INTO v_changes;
    END IF;

    IF cardinality(p_renewals) > 0 THEN
        SELECT array_agg(CASE WHEN l.started THEN coalesce(l.stop, '') END ORDER BY i), array_agg(l.run)
        INTO renewals, v_held
        FROM (SELECT unnest(p_renewals) f, generate_subscripts(p_renewals, 1) i) s LEFT JOIN LATERAL lease_of(p_project, f) l ON true;

        UPDATE leases SET expires_at = now() + lost_after_ms * interval '1 ms' WHERE run = ANY(v_held) AND started;
    END IF;

    IF cardinality(p_output) > 0 THEN
        -- Of a chunk that is sent again, only what is new is kept. So an attempt stores no more than its last offset.
        INSERT INTO logs
        SELECT run, attempt, through, stream, CASE WHEN known > start THEN substr(data, (known - start)::integer + 1) ELSE data END
        FROM (
            SELECT l.run, l.attempt, o."offset" AS start, o."offset" + octet_length(o.data) AS through, o.stream, o.data, greatest(
                (SELECT g.through FROM logs g WHERE (g.run, g.attempt) = (l.run, l.attempt) ORDER BY g.through DESC LIMIT 1),
                max(o."offset" + octet_length(o.data)) OVER (
                    PARTITION BY l.run ORDER BY o."offset" ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS known
            FROM unnest(p_output) o, LATERAL lease_of(p_project, o.fence) l
            -- The worker cuts its output. This leaves room for its mark and a result, and bounds one that does not.
            WHERE l.started AND o."offset" BETWEEN 0 AND l.log_bytes + 2097152
        ) chunks WHERE through > known
        ON CONFLICT DO NOTHING;
    END IF;

    IF cardinality(p_ends) > 0 THEN
        SELECT array_agg(CASE WHEN l.started OR EXISTS (
                   -- It was recorded before, and the reply was lost.
                   SELECT FROM runs r WHERE r.id = ((e).fence).run AND r.token = ((e).fence).token AND r.phase = (e).outcome OFFSET 0
               ) THEN '' END ORDER BY i),
               array_agg(l.run) FILTER (WHERE l.started AND (e).outcome = 'Succeeded'),
               array_agg(e) FILTER (WHERE l.started AND (e).outcome IN ('Failed', 'Cancelled', 'TimedOut', 'Lost')),
               bool_or(l.key IS NOT NULL)
        INTO ends, v_runs, v_others, awaited
        FROM (SELECT unnest(p_ends) e, generate_subscripts(p_ends, 1) i) s LEFT JOIN LATERAL lease_of(p_project, (e).fence) l ON true;

        -- Success needs no decision, so it is final here.
        DELETE FROM leases WHERE run = ANY(v_runs);
        WITH done AS (
            UPDATE runs r SET phase = 'Succeeded', exit_code = 0, finished_at = clock_timestamp(), revision = v_revision
            WHERE id = ANY(v_runs) AND phase = 'Running'
            RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change, parent IS NOT NULL OR labels ? 'outrigger.dev/job' AS led
        )
        SELECT v_changes || ARRAY(SELECT change FROM done), awaited OR EXISTS (SELECT FROM done WHERE led) INTO v_changes, awaited;

        FOREACH v_end IN ARRAY coalesce(v_others, '{}') LOOP
            UPDATE leases SET outcome = v_end.outcome, exit_code = v_end.exit_code, reason = nullif(left(v_end.reason, 1024), '')
            WHERE run = (v_end.fence).run AND outcome IS NULL;
        END LOOP;
    END IF;

    PERFORM append_feed(p_project, v_changes);
END $$;

-- What control decided for a lease that ended or expired, and what it knew of that lease when it did.
-- `phase` is how the attempt ended, or null if it never started. With `retry_after_ms`, the run is queued again.
CREATE TYPE settlement AS (
    run bigint, token bigint, started boolean, stopped boolean, outcome text,
    phase text, exit_code integer, reason text, retry_after_ms bigint, retry_reason text
);

-- Passes over a lease that has changed since control read it. Gives how many it settled.
CREATE FUNCTION settle_leases(p_project text, p_settlements settlement[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_settled integer := 0;
    v_cluster text;
    s settlement;
    r runs;
BEGIN
    FOREACH s IN ARRAY p_settlements LOOP
        DELETE FROM leases l
        WHERE l.run = s.run AND (l.token, l.project, l.started, l.stop IS NOT NULL) = (s.token, p_project, s.started, s.stopped)
          AND l.outcome IS NOT DISTINCT FROM s.outcome AND (l.outcome IS NOT NULL OR l.expires_at < now());
        CONTINUE WHEN NOT FOUND;
        v_settled := v_settled + 1;

        IF s.phase IS NULL THEN
            INSERT INTO queue SELECT lane, due, id FROM runs WHERE id = s.run;
            CONTINUE;
        END IF;

        UPDATE runs SET phase = s.phase, exit_code = s.exit_code, reason = s.reason, finished_at = clock_timestamp(),
            revision = v_revision
        WHERE id = s.run AND phase IN ('Queued', 'Running') RETURNING * INTO r;
        CONTINUE WHEN NOT FOUND;
        v_cluster := r.cluster;
        IF s.retry_after_ms IS NOT NULL THEN
            UPDATE runs u SET earlier = concat_ws(',', earlier, attempt_json(u)), phase = 'Queued', reason = s.retry_reason,
                due = now() + s.retry_after_ms * interval '1 ms',
                exit_code = NULL, finished_at = NULL, token = NULL, machine = NULL, cluster = NULL, started_at = NULL
            WHERE id = s.run RETURNING * INTO r;
            INSERT INTO queue VALUES (r.lane, r.due, r.id);
        END IF;
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, v_cluster)::change;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN v_settled;
END $$;
