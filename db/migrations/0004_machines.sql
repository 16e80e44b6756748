-- Machines: their identity, their two sessions, and the placing of runs on them.

CREATE TABLE machines (
    uid             uuid PRIMARY KEY,
    project         text NOT NULL,
    name            text NOT NULL,
    cluster         text NOT NULL,
    version         text NOT NULL,
    public_key      bytea NOT NULL,
    sealing_key     bytea NOT NULL,
    -- When it last got a certificate, and with it the CAs and the signing keys.
    renewed_at      timestamptz NOT NULL DEFAULT now(),
    -- The worker's credential.
    pepper          text,
    digest          bytea,
    -- The row stays after that, since its certificate may still be about.
    revoked_at      timestamptz,
    -- The worker's session, and the replica that holds it.
    session         bigint UNIQUE,
    worker_replica  uuid,
    worker          jsonb NOT NULL DEFAULT '{"state": "Offline"}',
    node_generation bigint NOT NULL DEFAULT 0,
    node_replica    uuid,
    node            jsonb NOT NULL DEFAULT '{"state": "Offline"}',
    node_events     jsonb
);
CREATE INDEX machines_revoked ON machines (revoked_at) WHERE revoked_at IS NOT NULL;

CREATE SEQUENCE sessions;

-- Those that hold machines' streams. When one falls silent, its machines count as offline.
CREATE TABLE replicas (
    id      uuid PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    -- What its workers said longer ago than this is recorded.
    lag_ms  bigint NOT NULL DEFAULT 0 CHECK (lag_ms BETWEEN 0 AND 3600000)
);

CREATE FUNCTION machine_status(m machines) RETURNS text LANGUAGE sql STABLE
    RETURN json_build_object(
        'phase', CASE WHEN m.revoked_at IS NOT NULL THEN 'Revoked'
                      WHEN 'Online' IN (m.worker ->> 'state', m.node ->> 'state') THEN 'Online' ELSE 'Offline' END,
        'cluster', m.cluster, 'version', m.version, 'worker', m.worker, 'node', m.node || jsonb_strip_nulls(jsonb_build_object('events', m.node_events)))::text;

CREATE FUNCTION offline(p_reason text) RETURNS jsonb LANGUAGE sql STABLE
    RETURN jsonb_build_object('state', 'Offline', 'since', rfc3339(now()), 'reason', left(p_reason, 1024));

CREATE FUNCTION publish_machine(p_revision bigint, m machines) RETURNS change[] LANGUAGE sql
    RETURN set_status(m.project, p_revision, 'Machine', m.name, machine_status(m));

-- Brings the status of each Provider in line with what the nodes serve.
CREATE FUNCTION publish_providers(p_project text, p_revision bigint) RETURNS change[] LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[] := '{}';
    v_nodes jsonb;
    v_trouble text;
    p record;
BEGIN
    FOR p IN SELECT name FROM resources WHERE project = p_project AND kind = 'Provider' LOOP
        v_nodes := coalesce(v_nodes, (
            SELECT coalesce(jsonb_object_agg(provider, nodes), '{}') FROM (
                SELECT provider, count(*) nodes FROM machines, jsonb_array_elements_text(node -> 'providers') provider
                WHERE project = p_project GROUP BY provider) served));
        v_trouble := NULL;
        IF NOT v_nodes ? p.name THEN
            SELECT format('on machine %s: %s', name, node -> 'troubles' ->> p.name) INTO v_trouble
            FROM machines WHERE project = p_project AND node -> 'troubles' ? p.name ORDER BY name LIMIT 1;
        END IF;
        v_changes := v_changes || set_status(p_project, p_revision, 'Provider', p.name, CASE
            WHEN v_nodes ? p.name THEN format('{"phase":"Ready","nodes":%s}', v_nodes -> p.name)
            WHEN v_trouble IS NOT NULL THEN format('{"phase":"Pending","nodes":0,"reason":%s}', to_json(v_trouble))
            ELSE '{"phase":"Pending","nodes":0,"reason":"no node that is online matches its placement"}' END);
    END LOOP;
    RETURN v_changes;
END $$;

-- Gives 'joined' with the machine, or 'refused' if the token is spent, or 'taken' if the name is.
CREATE FUNCTION join_machine(
    p_token text, p_name text, p_labels jsonb, p_version text, p_public_key bytea, p_sealing_key bytea,
    OUT outcome text, OUT machine uuid
) LANGUAGE plpgsql AS $$
DECLARE
    v_project text := (SELECT project FROM join_tokens WHERE id = p_token);
    v_revision bigint := next_revision(v_project);
    v_change change;
    t join_tokens;
    m machines;
BEGIN
    SELECT * INTO m FROM machines WHERE uid = (
        SELECT uid FROM resources WHERE (project, kind, cluster, namespace, name) = (v_project, 'Machine', '', '', p_name));
    SELECT * INTO t FROM join_tokens WHERE id = p_token AND uses_left > 0 AND expires_at > now() FOR UPDATE;
    IF m.public_key = p_public_key AND m.revoked_at IS NULL THEN
        SELECT 'joined', m.uid INTO outcome, machine;
    ELSIF t.id IS NULL THEN
        outcome := 'refused';
    ELSIF m.uid IS NOT NULL THEN
        outcome := 'taken';
    ELSE
        UPDATE join_tokens SET uses_left = uses_left - 1 WHERE id = p_token;
        INSERT INTO machines (uid, project, name, cluster, version, public_key, sealing_key)
        VALUES (gen_random_uuid(), v_project, p_name, t.cluster, p_version, p_public_key, p_sealing_key) RETURNING * INTO m;
        INSERT INTO resources AS r
        VALUES (v_project, 'Machine', '', '', p_name, m.uid, p_labels, 1, v_revision, now(), '{}', machine_status(m), t.cluster, t.cluster)
        RETURNING 'ADDED', resource_of(r) INTO v_change;
        PERFORM append_feed(v_project, use_clusters(v_project, v_revision, ARRAY[t.cluster]) || v_change);
        INSERT INTO audit (project, actor, action, targets) VALUES (v_project, 'join-token/' || p_token, 'join', ARRAY['machine/' || p_name]);
        SELECT 'joined', m.uid INTO outcome, machine;
    END IF;
END $$;

-- The caller holds the project's counter.
CREATE FUNCTION expel_machine(p_revision bigint, p_machine uuid) RETURNS change[] LANGUAGE plpgsql AS $$
DECLARE
    m machines;
BEGIN
    UPDATE machines SET revoked_at = now(), session = NULL, worker_replica = NULL, node_replica = NULL,
        worker = offline('revoked'), node = offline('revoked')
    WHERE uid = p_machine AND revoked_at IS NULL RETURNING * INTO m;
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    UPDATE leases SET outcome = 'Lost', reason = format('machine %s was revoked', m.name) WHERE machine = p_machine AND outcome IS NULL;
    RETURN publish_machine(p_revision, m) || publish_providers(m.project, p_revision);
END $$;

CREATE FUNCTION revoke_machine(p_project text, p_machine uuid, p_actor text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM append_feed(p_project, expel_machine(next_revision(p_project), p_machine));
    INSERT INTO audit (project, actor, action, targets)
    SELECT p_project, p_actor, 'revoke', ARRAY['machine/' || name] FROM machines WHERE uid = p_machine;
END $$;

-- Nothing, if the machine is revoked.
CREATE FUNCTION worker_credential(p_machine uuid) RETURNS TABLE (project text, name text, pepper text, digest bytea)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
    SELECT project, name, pepper, digest FROM machines WHERE uid = p_machine AND revoked_at IS NULL
$$;

-- Stores the first digest of a credential, or moves it to a newer pepper. `p_old` is what must be there now.
CREATE FUNCTION store_worker_credential(p_machine uuid, p_old bytea, p_pepper text, p_digest bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
DECLARE
    m machines;
BEGIN
    UPDATE machines SET pepper = p_pepper, digest = p_digest
    WHERE uid = p_machine AND revoked_at IS NULL AND digest IS NOT DISTINCT FROM p_old RETURNING * INTO m;
    IF FOUND AND p_old IS NULL THEN
        INSERT INTO audit (project, actor, action, targets) VALUES (m.project, 'machine/' || m.name, 'enrol', ARRAY['machine/' || m.name]);
    END IF;
END $$;

-- Opens a session if `closes` is null, and else closes that one. `held` has the tokens of the leases that it keeps.
CREATE TYPE session_change AS (
    machine uuid, closes bigint, version text, slots integer, commands boolean, handlers text[], held bigint[]
);

-- Gives, for each change, the session that it opened (null if the machine is revoked) and the one that it ended.
CREATE FUNCTION change_sessions(p_project text, p_replica uuid, p_changes session_change[])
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

-- Shows that a replica lives, and gives those of its sessions that have ended.
CREATE FUNCTION replica_heartbeat(p_replica uuid, p_lag_ms bigint, p_sessions bigint[]) RETURNS bigint[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
BEGIN
    INSERT INTO replicas VALUES (p_replica, now(), least(p_lag_ms, 3600000))
    ON CONFLICT (id) DO UPDATE SET seen_at = now(), lag_ms = excluded.lag_ms;
    RETURN ARRAY(SELECT unnest(p_sessions) EXCEPT SELECT session FROM machines WHERE session = ANY(p_sessions));
END $$;

CREATE TYPE node_state AS (machine uuid, generation bigint, version text, online boolean, providers text[], troubles jsonb, reason text);

-- Records what an edge says of its nodes. Word of an older connection than the one on record changes nothing.
-- Says whether any resource changed.
CREATE FUNCTION record_nodes(p_project text, p_replica uuid, p_nodes node_state[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    n node_state;
    m machines;
BEGIN
    FOREACH n IN ARRAY p_nodes LOOP
        UPDATE machines SET node_generation = n.generation, version = left(n.version, 64),
            node_replica = CASE WHEN n.online THEN p_replica END,
            node = CASE WHEN NOT n.online THEN offline(n.reason) ELSE jsonb_strip_nulls(jsonb_build_object(
                'state', 'Online', 'providers', n.providers, 'troubles', nullif(n.troubles, '{}'),
                'since', CASE WHEN node_generation = n.generation AND node_replica IS NOT NULL THEN node ->> 'since' ELSE rfc3339(now()) END)) END
        WHERE uid = n.machine AND project = p_project AND revoked_at IS NULL
          AND CASE WHEN node_replica IS NULL THEN n.online ELSE n.generation >= node_generation END
        RETURNING * INTO m;
        IF FOUND THEN
            v_changes := v_changes || publish_machine(v_revision, m);
        END IF;
    END LOOP;
    v_changes := v_changes || publish_providers(p_project, v_revision);
    PERFORM append_feed(p_project, v_changes);
    RETURN cardinality(v_changes) > 0;
END $$;

CREATE TYPE node_event AS (machine uuid, at timestamptz, event jsonb);

-- Keeps each machine's last ten. An event that it has already changes nothing.
CREATE FUNCTION record_node_events(p_project text, p_events node_event[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_machine uuid;
    m machines;
BEGIN
    FOR v_machine IN SELECT DISTINCT machine FROM unnest(p_events) LOOP
        UPDATE machines SET node_events = (
            SELECT jsonb_agg(event ORDER BY event ->> 'at') FROM (
                SELECT event FROM (
                    SELECT jsonb_array_elements(node_events)
                    UNION SELECT e.event || jsonb_build_object('at', rfc3339(e.at)) FROM unnest(p_events) e WHERE e.machine = v_machine
                ) known (event) ORDER BY event ->> 'at' DESC LIMIT 10) latest)
        WHERE uid = v_machine AND project = p_project AND revoked_at IS NULL RETURNING * INTO m;
        IF FOUND THEN
            v_changes := v_changes || publish_machine(v_revision, m);
        END IF;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;

-- Marks as offline the sides of up to `p_limit` machines that these replicas held.
CREATE FUNCTION drop_silent_machines(p_project text, p_replicas uuid[], p_limit integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    m machines;
BEGIN
    FOR m IN SELECT * FROM machines
             WHERE project = p_project AND (worker_replica = ANY(p_replicas) OR node_replica = ANY(p_replicas)) LIMIT p_limit LOOP
        IF m.worker_replica = ANY(p_replicas) THEN
            UPDATE machines SET session = NULL, worker_replica = NULL, worker = worker || offline('its ingress fell silent')
            WHERE uid = m.uid RETURNING * INTO m;
        END IF;
        IF m.node_replica = ANY(p_replicas) THEN
            UPDATE machines SET node_replica = NULL, node = offline('its edge fell silent') WHERE uid = m.uid RETURNING * INTO m;
        END IF;
        v_changes := v_changes || publish_machine(v_revision, m);
    END LOOP;
    PERFORM append_feed(p_project, v_changes || publish_providers(p_project, v_revision));
END $$;

-- The machine behind a worker session. `revision` is that of its Machine, so it moves when the labels do.
CREATE FUNCTION worker_of(p_session bigint)
RETURNS TABLE (uid uuid, project text, name text, cluster text, worker jsonb, sealing_key bytea, labels jsonb, spec text, revision bigint)
LANGUAGE sql STABLE AS $$
    SELECT m.uid, m.project, m.name, m.cluster, m.worker, m.sealing_key, r.labels, r.spec, r.revision
    FROM machines m, LATERAL (
        SELECT * FROM resources WHERE (project, kind, cluster, namespace, name) = (m.project, 'Machine', '', '', m.name) OFFSET 0) r
    WHERE m.session = p_session OFFSET 0
$$;

-- Asks for the first runs of a lane, one for each entry of `sessions`, and no more than its concurrency key has room for.
CREATE TYPE claim AS (lane uuid, sessions bigint[], project text, key text, key_limit bigint);

-- Offers runs to sessions. Control chose these by their Machines at `p_revisions`; if one of those has moved,
-- nothing is placed, and the rows name the sessions concerned and have no run.
CREATE FUNCTION place_runs(p_claims claim[], p_sessions bigint[], p_revisions bigint[], p_offer_ms bigint, p_log_bytes bigint)
RETURNS TABLE (session bigint, lane uuid, due timestamptz, run bigint, attempt integer, token bigint, name text, spec text,
               traceparent text)
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    c claim;
    v_room bigint;
BEGIN
    RETURN QUERY
    SELECT s.session, NULL::uuid, NULL::timestamptz, NULL::bigint, NULL::integer, NULL::bigint, NULL::text, NULL::text, NULL::text
    FROM unnest(p_sessions, p_revisions) s (session, revision) LEFT JOIN LATERAL worker_of(s.session) w ON true
    WHERE w.revision IS DISTINCT FROM s.revision;
    IF FOUND THEN
        RETURN;
    END IF;

    FOREACH c IN ARRAY p_claims LOOP
        v_room := cardinality(c.sessions);
        IF c.key IS NOT NULL THEN
            -- Replicas take turns. It is one lock for all keys, so that no order of them can deadlock.
            PERFORM pg_advisory_xact_lock(8031453519459477350);
            SELECT least(v_room, c.key_limit - count(*)) INTO v_room FROM leases l WHERE (l.project, l.key) = (c.project, c.key);
            CONTINUE WHEN v_room <= 0;
        END IF;
        RETURN QUERY
        WITH taken AS (
            DELETE FROM queue WHERE ctid = ANY(ARRAY(
                SELECT q.ctid FROM queue q WHERE q.lane = c.lane AND q.due <= now()
                ORDER BY q.due, q.run LIMIT v_room FOR UPDATE SKIP LOCKED))
            RETURNING queue.due, queue.run
        ), offers AS MATERIALIZED (
            SELECT t.*, r.attempt + 1 AS attempt, random_tag() AS token, r.name, r.spec, r.traceparent, r.project, r.lost_after_ms,
                   CASE WHEN r.attempt = 0 AND r.deadline < now() THEN 'Skipped' END AS outcome
            FROM (SELECT k.*, c.sessions[row_number() OVER (ORDER BY k.due, k.run)] AS session FROM taken k) t,
                 LATERAL (SELECT * FROM runs WHERE id = t.run OFFSET 0) r
        ), leased AS (
            INSERT INTO leases (run, token, session, machine, lost_after_ms, expires_at, attempt, project, machine_name, cluster,
                                log_bytes, key, outcome)
            SELECT o.run, o.token, o.session, m.uid, o.lost_after_ms, now() + p_offer_ms * interval '1 ms', o.attempt, o.project,
                   m.name, m.cluster, p_log_bytes, c.key, o.outcome
            -- A session that closed just now leaves these null, and the call fails rather than lose the run.
            FROM offers o LEFT JOIN LATERAL (SELECT * FROM machines WHERE machines.session = o.session OFFSET 0) m ON true
        )
        SELECT o.session, c.lane, o.due, o.run, o.attempt, o.token, o.name, o.spec, o.traceparent FROM offers o WHERE o.outcome IS NULL;
    END LOOP;
END $$;
