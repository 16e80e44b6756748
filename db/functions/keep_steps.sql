-- Gives a workflow's run the outputs and the artifacts of these steps of an earlier one, as far as they succeeded.
CREATE OR REPLACE FUNCTION keep_steps(p_earlier bigint, p_run bigint, p_steps text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO step_results SELECT p_run, step, part, succeeded, outputs FROM step_results
    WHERE run = p_earlier AND step = ANY(p_steps) AND succeeded;
    INSERT INTO artifacts SELECT p_run, path, project, maker, step, part, bytes, digest, executable, keep_ms, blob FROM artifacts a
    WHERE run = p_earlier AND EXISTS (SELECT FROM step_results s WHERE (s.run, s.step, s.part) = (p_run, a.step, a.part) OFFSET 0);
END $$;
