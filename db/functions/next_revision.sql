-- Locks the project's counter, and gives the revision that this transaction's changes will have.
CREATE OR REPLACE FUNCTION next_revision(p_project text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint;
BEGIN
    SELECT revision + 1 INTO v_revision FROM projects WHERE name = p_project AND NOT deleted FOR UPDATE;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = p_project;
    END IF;
    RETURN v_revision;
END $$;
