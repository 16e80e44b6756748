-- Carries out what control decided for a rollout, unless another step or a cancel came first.
CREATE OR REPLACE FUNCTION step_rollout(p_project text, p_run bigint, p_version bigint, s rollout_step) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_rest runs;
    c new_child;
    m child_move;
    r runs;
BEGIN
    UPDATE rollouts SET version = version + 1, listed = s.listed WHERE run = p_run AND version = p_version;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    SELECT id, due, traceparent, scheduled_at, deadline
    INTO v_rest.parent, v_rest.due, v_rest.traceparent, v_rest.scheduled_at, v_rest.deadline FROM runs WHERE id = p_run;
    FOREACH c IN ARRAY s.children LOOP
        r := make_run(p_project, v_revision, c.run, v_rest);
        INSERT INTO children VALUES (p_run, r.id, c.machine, true);
        v_changes := v_changes || ROW('ADDED', resource_of(r), NULL, NULL)::change;
    END LOOP;

    FOREACH m IN ARRAY s.moves LOOP
        CASE m.action
        WHEN 'count' THEN
            DELETE FROM children WHERE (parent, run) = (p_run, m.run);
        WHEN 'release' THEN
            UPDATE children SET held = false WHERE (parent, run) = (p_run, m.run) AND held;
            IF FOUND THEN
                PERFORM enqueue(m.run);
            END IF;
        WHEN 'hold' THEN
            DELETE FROM queue WHERE (lane, due, run) = (SELECT lane, due, id FROM runs WHERE id = m.run);
            IF FOUND THEN
                UPDATE children SET held = true WHERE (parent, run) = (p_run, m.run);
            END IF;
        WHEN 'stop' THEN
            v_changes := v_changes || stop_run(v_revision, m.run, m.reason);
        ELSE
            v_changes := v_changes || end_waiting(v_revision, m.run, m.action, m.reason);
        END CASE;
    END LOOP;

    UPDATE runs SET phase = s.phase, reason = s.reason, progress = s.progress, revision = v_revision,
        finished_at = CASE WHEN s.phase <> 'Running' THEN clock_timestamp() END
    WHERE id = p_run AND (phase, progress) IS DISTINCT FROM (s.phase, s.progress) RETURNING * INTO r;
    IF FOUND THEN
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
    END IF;
    DELETE FROM rollouts WHERE run = p_run AND s.phase <> 'Running';
    PERFORM append_feed(p_project, v_changes);
END $$;
