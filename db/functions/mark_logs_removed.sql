-- Says in their status that the output of these runs is gone. That comes first, so that nobody takes a part for the whole.
CREATE OR REPLACE FUNCTION mark_logs_removed(p_project text, p_runs bigint[], p_reason text) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
BEGIN
    WITH marked AS (
        UPDATE runs r SET stdout = 'Removed', reason = concat_ws('; ', reason, p_reason), revision = v_revision
        WHERE id = ANY(p_runs) AND stdout IS DISTINCT FROM 'Removed'
        RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM marked) INTO v_changes;
    PERFORM append_feed(p_project, v_changes);
END $$;
