CREATE OR REPLACE FUNCTION write_feed(p_project text, p_changes change[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH head AS (
        UPDATE projects SET revision = revision + 1, tag = random_tag() WHERE name = p_project RETURNING revision, tag
    )
    INSERT INTO feed
    SELECT p_project, revision, tag, now(), ARRAY(SELECT DISTINCT (c.resource).kind FROM unnest(p_changes) c),
           pg_column_size(p_changes), p_changes
    FROM head;
END $$;
