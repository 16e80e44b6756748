-- A hook. Revokes the machine.
CREATE OR REPLACE FUNCTION on_machine_deleted(p_project text, p_revision bigint, c change, p_reason text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM troubles WHERE (project, subject) = (p_project, 'machine/' || (c.resource).name);
    RETURN expel_machine(p_revision, (c.resource).uid, p_reason);
END $$;
