-- Records what workers of one project report. Each part is fenced, and can be repeated.
-- A verdict is null if the attempt does not hold the lease, empty if it is accepted, and else the reason to stop.
-- `awaited` says whether some other run may be waiting for one that has ended, and `stepped` whether only a workflow is.
CREATE OR REPLACE FUNCTION record_reports(
    p_project text, p_starts fence[], p_renewals fence[], p_output output[], p_ends ending[],
    OUT starts text[], OUT renewals text[], OUT ends text[], OUT awaited boolean, OUT stepped boolean
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp SET enable_seqscan = off
  SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_revision bigint;
    v_changes change[] := '{}';
    v_held bigint[];
    -- In order, so that `width_bucket` finds a run's place by halving.
    v_runs bigint[];
    v_tokens bigint[];
    v_machines text[];
    v_clusters text[];
    v_end ending;
    v_others ending[];
    v_reasons text[];
    v_stdouts text[];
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
        SELECT array_agg(run ORDER BY run), array_agg(token ORDER BY run), array_agg(machine_name ORDER BY run), array_agg(cluster ORDER BY run)
        INTO v_runs, v_tokens, v_machines, v_clusters FROM begun;

        WITH running AS (
            UPDATE runs r SET phase = 'Running', reason = NULL, stdout = NULL, attempt = attempt + 1, started_at = clock_timestamp(),
                revision = v_revision, token = v_tokens[width_bucket(id, v_runs)],
                machine = v_machines[width_bucket(id, v_runs)], cluster = v_clusters[width_bucket(id, v_runs)]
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
        WITH stored AS (INSERT INTO logs
        SELECT run, attempt, through, stream, CASE WHEN known > start THEN substr(data, (known - start)::integer + 1) ELSE data END, written_ms
        FROM (
            SELECT l.run, l.attempt, o."offset" AS start, o."offset" + octet_length(o.data) AS through, o.stream, o.data, o.written_ms, greatest(
                (SELECT g.through FROM logs g WHERE (g.run, g.attempt) = (l.run, l.attempt) ORDER BY g.through DESC LIMIT 1),
                max(o."offset" + octet_length(o.data)) OVER (
                    PARTITION BY l.run ORDER BY o."offset" ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS known
            FROM unnest(p_output) o, LATERAL lease_of(p_project, o.fence) l
            -- The worker cuts its output. This leaves room for its mark and a result, and bounds one that does not.
            WHERE l.started AND o."offset" BETWEEN 0 AND l.log_bytes + 2097152
        ) chunks WHERE through > known
        ON CONFLICT DO NOTHING RETURNING run, octet_length(data) + 64 AS bytes)
        INSERT INTO log_sizes AS s SELECT p_project, run, sum(bytes) FROM stored GROUP BY run ORDER BY run
        ON CONFLICT (project, run) DO UPDATE SET bytes = s.bytes + excluded.bytes;
    END IF;

    IF cardinality(p_ends) > 0 THEN
        SELECT array_agg(CASE WHEN l.started OR EXISTS (
                   -- It was recorded before, and the reply was lost.
                   SELECT FROM runs r WHERE r.id = ((e).fence).run AND r.token = ((e).fence).token AND r.phase = (e).outcome OFFSET 0
               ) THEN '' END ORDER BY i),
               -- Of an end that is there twice, `width_bucket` finds the last, so that is to be the first one sent.
               array_agg(l.run ORDER BY l.run, i DESC) FILTER (WHERE l.started AND (e).outcome = 'Succeeded'),
               array_agg(nullif(left((e).reason, 1024), '') ORDER BY l.run, i DESC) FILTER (WHERE l.started AND (e).outcome = 'Succeeded'),
               -- A worker need not say what became of stdout. Its mark past the limit shows a cut.
               array_agg(coalesce((e).stdout, (
                   SELECT 'Cut' FROM logs g WHERE (g.run, g.attempt) = (l.run, l.attempt) AND g.through > l.log_bytes AND g.stream IN (1, 2) LIMIT 1
               )) ORDER BY l.run, i DESC) FILTER (WHERE l.started AND (e).outcome = 'Succeeded'),
               array_agg(e) FILTER (WHERE l.started AND (e).outcome IN ('Failed', 'Cancelled', 'TimedOut', 'Lost')),
               bool_or(l.key IS NOT NULL)
        INTO ends, v_runs, v_reasons, v_stdouts, v_others, awaited
        FROM (SELECT unnest(p_ends) e, generate_subscripts(p_ends, 1) i) s LEFT JOIN LATERAL lease_of(p_project, (e).fence) l ON true;

        -- Success needs no decision, so it is final here.
        DELETE FROM leases WHERE run = ANY(v_runs);
        WITH done AS (
            UPDATE runs r SET phase = 'Succeeded', exit_code = 0, finished_at = clock_timestamp(), revision = v_revision,
                reason = v_reasons[width_bucket(id, v_runs)], stdout = v_stdouts[width_bucket(id, v_runs)]
            WHERE id = ANY(v_runs) AND phase = 'Running'
            RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change, parent IS NOT NULL OR labels ? 'outrigger.dev/job' AS led,
                parent IS NOT NULL AND EXISTS (SELECT FROM owned_runs WHERE run = r.id AND step IS NOT NULL OFFSET 0) AS is_step
        )
        SELECT v_changes || ARRAY(SELECT change FROM done), awaited OR EXISTS (SELECT FROM done WHERE led AND NOT is_step),
               EXISTS (SELECT FROM done WHERE is_step)
        INTO v_changes, awaited, stepped;

        FOREACH v_end IN ARRAY coalesce(v_others, '{}') LOOP
            UPDATE leases SET outcome = v_end.outcome, exit_code = v_end.exit_code, reason = nullif(left(v_end.reason, 1024), '')
            WHERE run = (v_end.fence).run AND outcome IS NULL;
            -- It enters the feed when control settles the lease.
            UPDATE runs SET stdout = v_end.stdout WHERE id = (v_end.fence).run AND phase = 'Running' AND v_end.stdout <> 'Whole';
        END LOOP;
    END IF;

    PERFORM append_feed(p_project, v_changes);
END $$;
