-- The hook runs with its caller's own rights, so naming one gains nothing that a direct call would not.
CREATE OR REPLACE FUNCTION call_hook(p_hook text, p_project text, p_revision bigint, c change, p_argument text) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
BEGIN
    EXECUTE format('SELECT %I($1, $2, $3, $4)', p_hook) INTO v_changes USING p_project, p_revision, c, p_argument;
    RETURN v_changes;
END $$;
