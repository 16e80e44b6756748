-- Deletes runs, with all that goes with them. A lease that outlived its run lets go of its concurrency key.
CREATE OR REPLACE FUNCTION remove_runs(p_revision bigint, p_runs bigint[]) RETURNS change[] LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := '{}';
    r runs;
BEGIN
    FOR r IN DELETE FROM runs WHERE id = ANY(p_runs) RETURNING * LOOP
        r.revision := p_revision;
        v_changes := v_changes || ROW('DELETED', resource_of(r), NULL, NULL)::change;
    END LOOP;
    -- This waits for a recording that is being added to.
    DELETE FROM ssh_sessions WHERE run = ANY(p_runs);
    DELETE FROM logs WHERE run = ANY(p_runs);
    DELETE FROM log_sizes WHERE run = ANY(p_runs);
    DELETE FROM leases WHERE run = ANY(p_runs);
    DELETE FROM fired_runs WHERE run = ANY(p_runs);
    DELETE FROM owned_runs WHERE run = ANY(p_runs);
    DELETE FROM workflows WHERE run = ANY(p_runs);
    DELETE FROM step_results WHERE run = ANY(p_runs);
    DELETE FROM artifacts WHERE run = ANY(p_runs);
    RETURN v_changes;
END $$;
