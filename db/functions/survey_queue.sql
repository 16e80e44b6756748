-- The lanes that have a run due, each with its first. `spec` is left out for the lanes that the caller knows.
CREATE OR REPLACE FUNCTION survey_queue(p_known uuid[])
RETURNS TABLE (lane uuid, due timestamptz, project text, spec text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE heads AS (
        (SELECT q.* FROM queue q ORDER BY q.lane, q.due LIMIT 1)
        UNION ALL
        SELECT n.* FROM heads h, LATERAL (SELECT * FROM queue q WHERE q.lane > h.lane ORDER BY q.lane, q.due LIMIT 1) n
    )
    SELECT h.lane, h.due, r.project, r.spec
    FROM heads h LEFT JOIN LATERAL (
        SELECT r.project, r.spec FROM runs r WHERE h.lane NOT IN (SELECT unnest(p_known)) AND r.id = h.run OFFSET 0
    ) r ON true
    WHERE h.due <= now();
END $$;
