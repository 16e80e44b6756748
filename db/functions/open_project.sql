-- A project's feed starts with an empty row, so that every cursor has a row to name.
CREATE OR REPLACE FUNCTION open_project(p_project text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM retire_project(p_project);
    INSERT INTO projects (name) VALUES (p_project) ON CONFLICT (name) DO UPDATE SET deleted = false;
    PERFORM write_feed(p_project, '{}');
END $$;
