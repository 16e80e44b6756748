-- Sets the status of a resource that has no cluster in its key. Gives no change if it had that status.
CREATE OR REPLACE FUNCTION set_status(p_project text, p_revision bigint, p_kind text, p_name text, p_status text) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
BEGIN
    UPDATE resources r SET status = p_status, revision = p_revision
    WHERE (project, kind, cluster, namespace, name) = (p_project, p_kind, '', '', p_name) AND status <> p_status
    RETURNING ARRAY[ROW('MODIFIED', resource_of(r), NULL, NULL)::change] INTO v_changes;
    RETURN coalesce(v_changes, '{}');
END $$;
