-- Gives how many of the steps counted.
CREATE OR REPLACE FUNCTION step_architectures(p_project text, p_steps architecture_step[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_counted integer := 0;
    s architecture_step;
    d dependant;
    a architectures;
    r resources;
BEGIN
    FOREACH s IN ARRAY p_steps LOOP
        SELECT * INTO a FROM architectures WHERE uid = s.uid AND version = s.version;
        CONTINUE WHEN NOT FOUND;
        v_counted := v_counted + 1;
        v_changes := v_changes || move_runs(p_project, v_revision, s.moves);
        UPDATE architectures SET version = DEFAULT, due = s.due, asked = s.asked, uses = s.uses, memory = s.memory,
            "order" = CASE WHEN EXISTS (SELECT FROM owned_runs WHERE (owner_kind, owner, project) = ('Architecture', s.uid::text, p_project))
                           THEN coalesce(s."order", "order") END,
            pending = s.pending, approved = CASE WHEN pending = s.pending THEN approved END, restored = false
        WHERE uid = s.uid;

        INSERT INTO secrets SELECT p_project, k.name, k.key, k.ciphertext FROM unnest(s.secrets) k
        ON CONFLICT (project, name) DO UPDATE SET key = excluded.key, ciphertext = excluded.ciphertext;
        IF s.states <> '{}' THEN
            PERFORM keep_states(a, s.states);
        END IF;
        INSERT INTO outbox (project, rule, lane, target, alert)
        SELECT p_project, rule, lane, target, alert FROM unnest(s.notices) WITH ORDINALITY ORDER BY ordinality;
        IF (s.receipt).sequence IS NOT NULL THEN
            INSERT INTO receipts VALUES (p_project, a.name, a.cluster, a.namespace, (s.receipt).sequence, (s.receipt).body, (s.receipt).signature);
            INSERT INTO receipt_keys VALUES ((s.receipt).key) ON CONFLICT DO NOTHING;
        END IF;
        -- A blocked architecture already has a tick requested, so only Influences needs one here. The new version voids a step
        -- that was decided on the old phase.
        FOREACH d IN ARRAY s.dependants LOOP
            UPDATE architectures SET asked = asked OR d.is_influenced, due = now(), version = DEFAULT
            WHERE (name, namespace, cluster, project) = (d.name, d.namespace, d.cluster, p_project);
        END LOOP;

        IF s.is_gone THEN
            DELETE FROM architectures WHERE uid = s.uid;
            DELETE FROM secrets WHERE project = p_project AND name = 'architecture/' || s.uid || '/key';
            DELETE FROM resources WHERE (project, kind, cluster, namespace, name) = (p_project, 'Architecture', a.cluster, a.namespace, a.name)
            RETURNING * INTO r;
            SELECT v_revision, s.status INTO r.revision, r.status;
            v_changes := v_changes || ROW('DELETED', resource_of(r), NULL, NULL)::change;
        ELSE
            UPDATE resources SET status = s.status, revision = v_revision
            WHERE (project, kind, cluster, namespace, name) = (p_project, 'Architecture', a.cluster, a.namespace, a.name) AND status <> s.status
            RETURNING * INTO r;
            IF FOUND THEN
                v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
            END IF;
        END IF;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN v_counted;
END $$;
