-- Revokes a machine. `p_reason` is for the runs that it holds.
CREATE OR REPLACE FUNCTION expel_machine(p_revision bigint, p_machine uuid, p_reason text) RETURNS change[] LANGUAGE plpgsql AS $$
DECLARE
    m machines;
BEGIN
    UPDATE machines SET revoked_at = now(), held = false, session = NULL, worker_replica = NULL, node_replica = NULL,
        worker = offline('revoked'), node = offline('revoked')
    WHERE uid = p_machine AND revoked_at IS NULL RETURNING * INTO m;
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    -- An attempt that has started keeps its lease until the machine says that it has stopped, or the lease expires.
    UPDATE leases SET outcome = CASE WHEN NOT started THEN 'Lost' END, reason = p_reason
    WHERE machine = p_machine AND outcome IS NULL;
    DELETE FROM standing WHERE machine = p_machine;
    DELETE FROM daemon_logs WHERE machine = p_machine;
    PERFORM set_conditions(m.project, p_machine, '{}', '{}');
    RETURN publish_machine(p_revision, m);
END $$;
