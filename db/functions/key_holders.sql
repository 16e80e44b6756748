-- How many attempts and workflows hold a concurrency key.
CREATE OR REPLACE FUNCTION key_holders(p_project text, p_key text) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT count(*) FROM leases WHERE (project, key) = (p_project, p_key))
         + (SELECT count(*) FROM workflows WHERE (project, key) = (p_project, p_key) AND began_at IS NOT NULL);
END $$;
