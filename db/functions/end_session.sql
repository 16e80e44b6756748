-- Records the end that a session's machine has told. A run that had ended without it stays as it is.
CREATE OR REPLACE FUNCTION end_session(p_project text, p_run bigint, p_phase text, p_reason text, p_exit_code integer, p_stdout text,
                                       p_lasted_ms bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
BEGIN
    DELETE FROM ssh_sessions WHERE run = p_run;
    WITH ended AS (
        UPDATE runs r SET phase = p_phase, reason = nullif(p_reason, ''), exit_code = p_exit_code, stdout = p_stdout, revision = v_revision,
            finished_at = least(now(), started_at + p_lasted_ms * interval '1 ms')
        WHERE id = p_run AND phase = 'Running' RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM ended) INTO v_changes;
    PERFORM append_feed(p_project, v_changes);
END $$;
