-- A hook. Deletes the daemon's logs.
CREATE OR REPLACE FUNCTION on_daemon_deleted(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM daemon_logs WHERE daemon = (c.resource).uid;
    RETURN '{}';
END $$;
