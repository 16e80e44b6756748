-- Ends cancelled runs whose workers have not answered. Each lease stays, so that its concurrency key is held for as long
-- as the job may run, and so that a worker that returns is told to stop and can send the rest of the output.
CREATE OR REPLACE FUNCTION abandon_runs(p_project text, p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
BEGIN
    WITH ended AS (
        UPDATE runs r SET phase = 'Cancelled', finished_at = clock_timestamp(), revision = v_revision,
            reason = format('%s; machine %s has not answered, and stops it when it returns or after lostAfter',
                            (SELECT stop FROM leases WHERE run = r.id), r.machine)
        WHERE id = ANY(p_runs) AND phase = 'Running' RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM ended) INTO v_changes;
    PERFORM append_feed(p_project, v_changes);
END $$;
