CREATE OR REPLACE FUNCTION record_facts(p_project text, p_machine uuid, p_facts jsonb, p_trouble text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    m machines;
BEGIN
    UPDATE machines SET facts = p_facts, trouble = p_trouble WHERE uid = p_machine AND revoked_at IS NULL RETURNING * INTO m;
    IF FOUND THEN
        PERFORM append_feed(p_project, publish_machine(v_revision, m));
    END IF;
END $$;
