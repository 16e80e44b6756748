-- Gives, for each change, the session that it opened (null if the machine is revoked) and the one that it ended.
CREATE OR REPLACE FUNCTION change_sessions(p_project text, p_replica uuid, p_changes session_change[])
RETURNS TABLE (opened bigint, ended bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    c session_change;
    m machines;
BEGIN
    INSERT INTO replicas VALUES (p_replica, now()) ON CONFLICT (id) DO UPDATE SET seen_at = now();
    FOREACH c IN ARRAY p_changes LOOP
        SELECT * INTO m FROM machines WHERE uid = c.machine AND project = p_project AND revoked_at IS NULL;
        opened := NULL;
        ended := NULL;
        IF FOUND AND c.closes IS NULL THEN
            opened := nextval('sessions');
            ended := m.session;
            UPDATE machines SET session = opened, worker_replica = p_replica, version = left(c.version, 64),
                worker = jsonb_build_object('state', 'Online', 'since', rfc3339(now()), 'slots', c.slots,
                                            'commands', c.commands, 'handlers', c.handlers)
            WHERE uid = c.machine RETURNING * INTO m;
            UPDATE leases SET session = opened,
                outcome = CASE WHEN token <> ALL(c.held) THEN 'Lost' END,
                reason = CASE WHEN token <> ALL(c.held) THEN format('machine %s came back without it', m.name) END
            WHERE machine = c.machine AND outcome IS NULL;
            v_changes := v_changes || publish_machine(v_revision, m);
        ELSIF FOUND AND m.session = c.closes THEN
            ended := m.session;
            UPDATE machines SET session = NULL, worker_replica = NULL, worker = worker || offline('its connection closed')
            WHERE uid = c.machine RETURNING * INTO m;
            UPDATE leases SET outcome = 'Lost' WHERE machine = c.machine AND NOT started AND outcome IS NULL;
            v_changes := v_changes || publish_machine(v_revision, m);
        END IF;
        RETURN NEXT;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
