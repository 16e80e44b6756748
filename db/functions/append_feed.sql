-- A write that changed nothing takes no revision.
CREATE OR REPLACE FUNCTION append_feed(p_project text, p_changes change[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(p_changes) > 0 THEN
        PERFORM write_feed(p_project, p_changes);
    END IF;
END $$;
