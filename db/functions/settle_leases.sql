-- Passes over a lease that has changed since control read it. Gives how many it settled.
CREATE OR REPLACE FUNCTION settle_leases(p_project text, p_settlements settlement[]) RETURNS integer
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
            -- A run has the artifacts of its last attempt alone.
            DELETE FROM artifacts WHERE maker = s.run;
        END IF;
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, v_cluster)::change;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN v_settled;
END $$;
