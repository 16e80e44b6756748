CREATE OR REPLACE FUNCTION revoke_machine(p_project text, p_machine uuid, p_actor text, p_reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM append_feed(p_project, expel_machine(next_revision(p_project), p_machine, p_reason));
    INSERT INTO audit (project, actor, action, targets)
    SELECT p_project, p_actor, 'revoke', ARRAY['machine/' || name] FROM machines WHERE uid = p_machine;
END $$;
