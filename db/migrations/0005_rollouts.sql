-- Runs that control makes, holds back and ends by itself, and the first use of that: rollouts.
--
-- A function here that takes `p_revision` is called with the project's counter held, and gives its changes.

-- The parents that have not ended.
CREATE TABLE rollouts (
    run     bigint PRIMARY KEY,
    -- A step counts only if it was decided at this version.
    version bigint NOT NULL DEFAULT 0,
    -- The last machine, by name, that was considered for a child. Null once all were.
    listed  text COLLATE "C" DEFAULT '',
    -- Why it was cancelled.
    stop    text
);

-- The children that their parent has not counted as ended yet.
CREATE TABLE children (
    parent  bigint NOT NULL,
    run     bigint NOT NULL,
    machine uuid NOT NULL,
    held    boolean NOT NULL,
    PRIMARY KEY (parent, run)
);
CREATE INDEX children_released ON children (parent) WHERE NOT held;

CREATE TYPE new_run AS (name text, labels jsonb, spec text, scope text, lane uuid, lost_after_ms bigint);

-- Makes a run that is in no queue. `p_rest` has its other columns; one with a phase has ended at once.
CREATE FUNCTION make_run(p_project text, p_revision bigint, n new_run, p_rest runs) RETURNS runs LANGUAGE plpgsql AS $$
DECLARE
    r runs;
BEGIN
    INSERT INTO runs (uid, lane, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope,
                      traceparent, parent, scheduled_at, deadline, phase, reason, finished_at)
    VALUES (gen_random_uuid(), n.lane, p_revision, now(), p_rest.due, n.lost_after_ms, p_project, n.name, n.labels, n.spec, n.scope,
            p_rest.traceparent, p_rest.parent, p_rest.scheduled_at, p_rest.deadline, coalesce(p_rest.phase, 'Queued'),
            p_rest.reason, CASE WHEN p_rest.phase IS NOT NULL THEN now() END)
    RETURNING * INTO r;
    RETURN r;
END $$;

-- Lets a run begin that was in no queue.
CREATE FUNCTION enqueue(p_run bigint) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO queue SELECT lane, due, id FROM runs WHERE id = p_run AND lane IS NOT NULL;
    IF NOT FOUND THEN
        INSERT INTO rollouts (run) VALUES (p_run);
    END IF;
END $$;

-- Ends a run if it is Queued, wherever it waits.
CREATE FUNCTION end_waiting(p_revision bigint, p_run bigint, p_phase text, p_reason text) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    r runs;
BEGIN
    UPDATE runs SET phase = p_phase, reason = p_reason, finished_at = clock_timestamp(), revision = p_revision
    WHERE id = p_run AND phase = 'Queued' RETURNING * INTO r;
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    -- Placement does not take the counter. The first statement waits for it, so the second sees its lease.
    DELETE FROM queue WHERE (lane, due, run) = (r.lane, r.due, r.id);
    DELETE FROM leases WHERE run = p_run;
    DELETE FROM rollouts WHERE run = p_run;
    DELETE FROM scheduled_runs WHERE run = p_run;
    UPDATE children SET held = false WHERE (parent, run) = (r.parent, r.id);
    RETURN ARRAY[ROW('MODIFIED', resource_of(r), NULL, NULL)::change];
END $$;

-- Ends a queued run as Cancelled, and marks a running one for its worker or its rollout to stop.
CREATE FUNCTION stop_run(p_revision bigint, p_run bigint, p_reason text) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := end_waiting(p_revision, p_run, 'Cancelled', p_reason);
BEGIN
    UPDATE leases SET stop = p_reason, stop_at = now() WHERE run = p_run AND stop IS NULL;
    UPDATE rollouts SET stop = p_reason, version = version + 1 WHERE run = p_run AND stop IS NULL;
    RETURN v_changes;
END $$;

CREATE FUNCTION cancel_run(p_project text, p_run bigint, p_actor text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
BEGIN
    INSERT INTO audit (project, actor, action, targets)
    SELECT p_project, p_actor, 'cancel', ARRAY['run/' || name] FROM runs WHERE id = p_run AND phase IN ('Queued', 'Running');
    PERFORM append_feed(p_project, stop_run(v_revision, p_run, 'cancelled on request'));
END $$;

-- Ends cancelled runs whose workers have not answered. Each lease stays, so that its concurrency key is held for as long
-- as the job may run, and so that a worker that returns is told to stop and can send the rest of the output.
CREATE FUNCTION abandon_runs(p_project text, p_runs bigint[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
BEGIN
    WITH ended AS (
        UPDATE runs r SET phase = 'Cancelled', finished_at = clock_timestamp(), revision = v_revision,
            reason = format('%s; machine %s has not answered, and stops it when it returns or after lostAfter',
                            (SELECT stop FROM leases WHERE run = r.id), r.machine)
        WHERE id = ANY(p_runs) AND phase = 'Running' RETURNING ROW('MODIFIED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM ended) INTO v_changes;
    PERFORM append_feed(p_project, v_changes);
END $$;

CREATE TYPE new_child AS (machine uuid, run new_run);
-- `action` is count, release, hold, stop, or the phase to end it in if it is Queued.
CREATE TYPE child_move AS (run bigint, action text, reason text);
CREATE TYPE rollout_step AS (listed text, children new_child[], moves child_move[], progress text, phase text, reason text);

-- Carries out what control decided for a rollout, unless another step or a cancel came first.
CREATE FUNCTION step_rollout(p_project text, p_run bigint, p_version bigint, s rollout_step) RETURNS void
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
