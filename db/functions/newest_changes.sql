-- The project's newest feed row, if it is small. After a write in the same statement, that is the write's own.
CREATE OR REPLACE FUNCTION newest_changes(p_project text, p_is_wanted boolean,
    OUT revision bigint, OUT tag bigint, OUT previous_tag bigint, OUT changes change[]
) LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    IF p_is_wanted THEN
        SELECT f.revision, f.tag, (SELECT e.tag FROM feed e WHERE (e.project, e.revision) = (p_project, f.revision - 1)), f.changes
        INTO revision, tag, previous_tag, changes
        FROM (SELECT * FROM feed n WHERE n.project = p_project ORDER BY n.revision DESC LIMIT 1) f WHERE f.size <= 16384;
    END IF;
END $$;
