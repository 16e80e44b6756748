-- Carries out what control decided for a rollout, unless another step or a cancel came first.
CREATE OR REPLACE FUNCTION step_rollout(p_project text, p_run bigint, p_version bigint, s rollout_step) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
    r runs;
BEGIN
    UPDATE rollouts SET version = version + 1, listed = s.listed WHERE run = p_run AND version = p_version;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    v_changes := move_runs(p_project, v_revision, s.moves);

    UPDATE runs SET phase = s.phase, reason = s.reason, progress = s.progress, revision = v_revision,
        finished_at = CASE WHEN s.phase <> 'Running' THEN clock_timestamp() END
    WHERE id = p_run AND (phase, progress) IS DISTINCT FROM (s.phase, s.progress) RETURNING * INTO r;
    IF FOUND THEN
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
    END IF;
    DELETE FROM rollouts WHERE run = p_run AND s.phase <> 'Running';
    PERFORM append_feed(p_project, v_changes);
END $$;
