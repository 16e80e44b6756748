-- A hook. Each architecture with a tick requested checks again whether it may begin.
CREATE OR REPLACE FUNCTION wake_waiting_architectures(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE architectures SET due = now(), version = DEFAULT WHERE project = p_project AND asked;
    RETURN '{}';
END $$;
