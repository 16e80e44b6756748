-- Makes those of these clusters that are not there yet.
CREATE OR REPLACE FUNCTION use_clusters(p_project text, p_revision bigint, p_clusters text[]) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
BEGIN
    WITH made AS (
        INSERT INTO resources AS r
        SELECT p_project, 'Cluster', '', '', c, gen_random_uuid(), '{}', 1, p_revision, now(), '{}', '{}', '', c
        FROM unnest(p_clusters) c
        ON CONFLICT DO NOTHING
        RETURNING ROW('ADDED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM made) INTO v_changes;
    RETURN v_changes;
END $$;
