-- Cancels up to `p_limit` of the runs of a job that is being deleted, if they wait; also the children of its rollouts.
-- The newest go first, so that no held one is released meanwhile.
CREATE OR REPLACE FUNCTION cancel_waiting_runs(p_project text, p_revision bigint, p_job text, p_limit integer) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := '{}';
    v_run bigint;
BEGIN
    FOR v_run IN SELECT own.run FROM scheduled_runs s, LATERAL (SELECT s.run UNION ALL SELECT c.run FROM children c WHERE c.parent = s.run) own
                 WHERE (s.project, s.job) = (p_project, p_job) AND (SELECT phase FROM runs WHERE id = own.run) = 'Queued'
                 ORDER BY s.run DESC LIMIT p_limit LOOP
        v_changes := v_changes || end_waiting(p_revision, v_run, 'Cancelled', 'its job was deleted');
    END LOOP;
    RETURN v_changes;
END $$;
