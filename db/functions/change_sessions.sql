-- Opens, closes or vouches for workers' sessions. Gives, for each change, its outcome and the session that that concerns:
-- 'opened'; 'replaced', which opened one in the place of another; 'contested', whose holder is now to answer; 'clone';
-- or null, if the machine is refused or there is nothing to say.
CREATE OR REPLACE FUNCTION change_sessions(p_project text, p_replica uuid, p_changes session_change[])
RETURNS TABLE (result text, concerned bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_patience interval;
    c session_change;
    m machines;
BEGIN
    INSERT INTO replicas VALUES (p_replica, now()) ON CONFLICT (id) DO UPDATE SET seen_at = now();
    FOREACH c IN ARRAY p_changes LOOP
        result := NULL;
        concerned := NULL;
        SELECT * INTO m FROM machines WHERE uid = c.machine AND project = p_project AND revoked_at IS NULL AND NOT held;
        IF NOT FOUND THEN
            NULL;
        ELSIF c.answers IS NOT NULL THEN
            UPDATE machines SET answered = true WHERE uid = c.machine AND session = c.answers;
        ELSIF c.closes IS NOT NULL THEN
            IF m.session = c.closes THEN
                UPDATE machines SET session = NULL, worker_replica = NULL, worker = worker || offline('its connection closed')
                WHERE uid = c.machine RETURNING * INTO m;
                UPDATE leases SET outcome = 'Lost' WHERE machine = c.machine AND NOT started AND outcome IS NULL;
                v_changes := v_changes || publish_machine(v_revision, m);
            END IF;
        ELSE
            IF m.session IS NULL OR m.instance IS NULL OR m.instance = c.instance THEN
                -- A known clone must not use a break of the first one's link to have its runs called lost.
                IF c.instance = ANY(m.clones) AND EXISTS (SELECT FROM leases WHERE machine = c.machine AND started AND outcome IS NULL) THEN
                    result := 'clone';
                END IF;
            ELSE
                v_patience := interval '5 seconds' + coalesce((SELECT lag_ms FROM replicas WHERE id = m.worker_replica), 0) * interval '1 ms';
                IF m.challenged_at IS NULL OR m.challenged_at < now() - 2 * v_patience THEN
                    UPDATE machines SET challenged_at = now(), answered = false WHERE uid = c.machine;
                    result := 'contested';
                ELSIF m.answered THEN
                    result := 'clone';
                ELSIF m.challenged_at > now() - v_patience THEN
                    result := 'contested';
                ELSIF c.instance = ANY(m.clones) AND EXISTS (SELECT FROM leases WHERE machine = c.machine AND started AND outcome IS NULL) THEN
                    result := 'clone';
                END IF;
            END IF;

            IF result = 'contested' THEN
                concerned := m.session;
            ELSIF result = 'clone' THEN
                UPDATE machines SET challenged_at = NULL,
                    clones = CASE WHEN c.instance IS NULL THEN clones ELSE (c.instance || array_remove(clones, c.instance))[:64] END,
                    worker = CASE WHEN (worker ->> 'cloneSeenAt')::timestamptz > now() - interval '1 minute' THEN worker
                                  ELSE worker || jsonb_build_object('cloneSeenAt', rfc3339(now())) END
                WHERE uid = c.machine RETURNING * INTO m;
                v_changes := v_changes || publish_machine(v_revision, m);
            ELSE
                result := CASE WHEN m.session IS NULL THEN 'opened' ELSE 'replaced' END;
                concerned := nextval('sessions');
                UPDATE machines SET session = concerned, worker_replica = p_replica, version = left(c.version, 64),
                    instance = c.instance, challenged_at = NULL, clones = array_remove(clones, c.instance),
                    worker = jsonb_build_object('state', 'Online', 'since', rfc3339(now()), 'slots', c.slots,
                                                'commands', c.commands, 'handlers', c.handlers, 'capabilities', c.capabilities)
                WHERE uid = c.machine RETURNING * INTO m;
                UPDATE leases SET session = concerned,
                    outcome = CASE WHEN token <> ALL(c.held) THEN 'Lost' END,
                    reason = CASE WHEN token <> ALL(c.held) THEN format('machine %s came back without it', m.name) END
                WHERE machine = c.machine AND outcome IS NULL;
                v_changes := v_changes || publish_machine(v_revision, m);
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
