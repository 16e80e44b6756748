-- Releases held runs, and looks at those whose time to start is up. One that has not started ends Skipped if it has a
-- deadline, and is marked late if it has none, as is a rollout's child whose machine is off.
CREATE OR REPLACE FUNCTION advance_scheduled(p_project text, p_release bigint[], p_check bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_run bigint;
    r runs;
BEGIN
    FOR v_run IN UPDATE scheduled_runs SET check_at = NULL WHERE run = ANY(p_check) AND check_at IS NOT NULL RETURNING run LOOP
        FOR r IN UPDATE runs SET late = true, revision = v_revision
                 WHERE phase = 'Queued' AND attempt = 0 AND deadline IS NULL AND id = ANY(ARRAY(
                     SELECT run FROM children c WHERE parent = v_run AND (SELECT worker_replica IS NULL FROM machines WHERE uid = c.machine)))
                 RETURNING * LOOP
            v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
        END LOOP;
        SELECT * INTO r FROM runs WHERE id = v_run AND phase = 'Queued' AND attempt = 0;
        CONTINUE WHEN NOT FOUND;
        IF r.deadline IS NULL THEN
            UPDATE runs SET late = true, revision = v_revision WHERE id = v_run RETURNING * INTO r;
            v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
        ELSE
            v_changes := v_changes || end_waiting(v_revision, v_run, 'Skipped', 'it had not started by its startDeadline');
        END IF;
    END LOOP;
    FOR v_run IN UPDATE scheduled_runs SET held = false WHERE run = ANY(p_release) AND held RETURNING run LOOP
        DELETE FROM scheduled_runs e USING scheduled_runs s
        WHERE s.run = v_run AND (e.project, e.job) = (s.project, s.job) AND NOT e.held AND e.run < v_run AND NOT may_be_at_work(e.run);
        PERFORM enqueue(v_run);
        UPDATE runs SET reason = NULL, revision = v_revision WHERE id = v_run RETURNING * INTO r;
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
