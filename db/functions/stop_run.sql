-- Ends a queued run as Cancelled, and marks a running one for its worker, its rollout or its workflow to stop.
CREATE OR REPLACE FUNCTION stop_run(p_revision bigint, p_run bigint, p_reason text) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := end_waiting(p_revision, p_run, 'Cancelled', p_reason);
BEGIN
    UPDATE leases SET stop = p_reason, stop_at = now() WHERE run = p_run AND stop IS NULL;
    UPDATE fired_runs SET stop = p_reason, stop_at = now() WHERE run = p_run AND stop IS NULL;
    UPDATE ssh_sessions SET stop = p_reason WHERE run = p_run AND stop IS NULL;
    UPDATE rollouts SET stop = p_reason, version = version + 1 WHERE run = p_run AND stop IS NULL;
    UPDATE workflows SET stop = p_reason, version = version + 1, due = now() WHERE run = p_run AND stop IS NULL;
    RETURN v_changes;
END $$;
