CREATE OR REPLACE FUNCTION cancel_run(p_project text, p_run bigint, p_actor text, p_reason text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
BEGIN
    INSERT INTO audit (project, actor, action, targets)
    SELECT p_project, p_actor, 'cancel', ARRAY['run/' || name] FROM runs WHERE id = p_run AND phase IN ('Queued', 'Running');
    PERFORM append_feed(p_project, stop_run(v_revision, p_run, p_reason));
END $$;
