-- Deletes runs that have ended.
CREATE OR REPLACE FUNCTION prune_runs(p_project text, p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    u runs;
BEGIN
    FOR u IN DELETE FROM runs WHERE id = ANY(p_runs) RETURNING * LOOP
        u.revision := v_revision;
        v_changes := v_changes || ROW('DELETED', resource_of(u), NULL, NULL)::change;
    END LOOP;
    PERFORM forget_runs(p_runs);
    PERFORM append_feed(p_project, v_changes);
END $$;
