-- Carries out what control decided for a workflow's run, unless another move or a cancel came first. The first move is not
-- made while its concurrency key is taken.
CREATE OR REPLACE FUNCTION move_workflow(p_project text, p_run bigint, p_version bigint, m workflow_move) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
    w workflows;
    r runs;
BEGIN
    SELECT * INTO w FROM workflows WHERE run = p_run AND version = p_version;
    IF NOT FOUND OR (m.resumes IS NOT NULL AND NOT EXISTS (SELECT FROM runs WHERE id = m.resumes)) THEN
        RETURN;
    END IF;
    IF w.began_at IS NULL AND m.key IS NOT NULL THEN
        -- It is the lock of `place_runs`.
        PERFORM pg_advisory_xact_lock(8031453519459477350);
        -- One that has waited longer goes first.
        IF key_holders(p_project, m.key) >= m.key_limit OR EXISTS (
            SELECT FROM workflows e WHERE e.run < p_run AND (e.project, e.key, e.key_limit) = (p_project, m.key, m.key_limit) AND e.began_at IS NULL
        ) THEN
            UPDATE workflows SET key = m.key, key_limit = m.key_limit, due = NULL WHERE run = p_run;
            RETURN;
        END IF;
    END IF;
    UPDATE workflows SET version = version + 1, due = m.due, running = m.running, key = m.key, began_at = coalesce(began_at, now())
    WHERE run = p_run;

    IF m.resumes IS NOT NULL THEN
        PERFORM keep_steps(m.resumes, p_run, m.kept);
    END IF;
    -- Outputs come last in a log. A rollout's are its children's.
    INSERT INTO step_results
    SELECT p_run, e.step, c.part, c.phase = 'Succeeded', (
        SELECT string_agg(data, '' ORDER BY through) FROM logs g
        WHERE (g.run, g.attempt) = (c.id, c.attempt) AND stream IN (3, 5)
          AND through > (SELECT max(through) - 2097152 FROM logs l WHERE (l.run, l.attempt) = (c.id, c.attempt)))
    FROM unnest(m.ended) e, LATERAL (
        SELECT id, attempt, phase, e.part FROM runs WHERE id = e.run
        UNION ALL SELECT id, attempt, phase, placed_on FROM runs WHERE parent = e.run OFFSET 0) c
    WHERE c.attempt > 0 ON CONFLICT DO NOTHING;
    v_changes := move_runs(p_project, v_revision, m.moves);

    UPDATE runs SET phase = m.phase, reason = m.reason, steps = m.steps, revision = v_revision,
        finished_at = CASE WHEN m.phase <> 'Running' THEN clock_timestamp() END
    WHERE id = p_run AND (phase, steps) IS DISTINCT FROM (m.phase, m.steps) RETURNING * INTO r;
    IF FOUND THEN
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
    END IF;
    IF m.phase <> 'Running' AND NOT has_leased_steps(p_run) THEN
        DELETE FROM workflows WHERE run = p_run;
    END IF;
    PERFORM append_feed(p_project, v_changes);
END $$;
