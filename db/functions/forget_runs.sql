-- Deletes what goes with runs that are deleted. A lease that outlived its run lets go of its concurrency key.
CREATE OR REPLACE FUNCTION forget_runs(p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM logs WHERE run = ANY(p_runs);
    DELETE FROM log_sizes WHERE run = ANY(p_runs);
    DELETE FROM leases WHERE run = ANY(p_runs);
    DELETE FROM scheduled_runs WHERE run = ANY(p_runs);
END $$;
