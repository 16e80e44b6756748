-- Ends a run if it is Queued, wherever it waits.
CREATE OR REPLACE FUNCTION end_waiting(p_revision bigint, p_run bigint, p_phase text, p_reason text) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    r runs;
BEGIN
    UPDATE runs SET phase = p_phase, reason = p_reason, finished_at = clock_timestamp(), revision = p_revision
    WHERE id = p_run AND phase = 'Queued' RETURNING * INTO r;
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    -- Placement does not take the counter. The first statement waits for it, so the second sees its lease.
    DELETE FROM queue WHERE (lane, due, run) = (r.lane, r.due, r.id);
    DELETE FROM leases WHERE run = p_run;
    DELETE FROM rollouts WHERE run = p_run;
    DELETE FROM workflows WHERE run = p_run;
    DELETE FROM owned_runs WHERE run = p_run AND NOT awaited;
    UPDATE owned_runs SET held = false WHERE run = p_run AND held;
    RETURN ARRAY[ROW('MODIFIED', resource_of(r), NULL, NULL)::change];
END $$;
