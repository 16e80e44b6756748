-- Ends runs whose workers cannot say that they have stopped. Each lease stays, so that its concurrency key is held for as
-- long as the job may run, and so that a worker that returns is told to stop and can send the rest of the output.
CREATE OR REPLACE FUNCTION abandon_runs(p_project text, p_runs bigint[], p_phases text[], p_reasons text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
BEGIN
    WITH ended AS (
        UPDATE runs r SET phase = p_phases[array_position(p_runs, id)], reason = p_reasons[array_position(p_runs, id)],
            finished_at = clock_timestamp(), revision = v_revision
        WHERE id = ANY(p_runs) AND phase = 'Running' RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM ended) INTO v_changes;
    PERFORM append_feed(p_project, v_changes);
END $$;
