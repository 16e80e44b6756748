-- Ends the run of an approval, unless it has ended or its time is up. Says whether it did.
CREATE OR REPLACE FUNCTION decide_step(
    p_project text, p_run bigint, p_phase text, p_reason text, p_actor text, p_action text, p_targets text[], p_detail text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
BEGIN
    IF NOT EXISTS (SELECT FROM runs WHERE id = p_run AND phase = 'Queued' AND coalesce(deadline > now(), true)) THEN
        RETURN false;
    END IF;
    PERFORM append_feed(p_project, end_waiting(v_revision, p_run, p_phase, p_reason));
    INSERT INTO audit (project, actor, action, targets, detail) VALUES (p_project, p_actor, p_action, p_targets, p_detail);
    RETURN true;
END $$;
