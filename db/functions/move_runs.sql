-- The one way in which an owner makes, holds, releases, stops and forgets its runs. `src/owned_runs.rs` describes each action.
CREATE OR REPLACE FUNCTION move_runs(p_project text, p_revision bigint, p_moves run_move[]) RETURNS change[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := '{}';
    v_run bigint;
    m run_move;
    n new_run;
    r runs;
BEGIN
    FOREACH m IN ARRAY p_moves LOOP
        CASE m.action
        WHEN 'add', 'add_held', 'add_ended' THEN
            n := m.new_run;
            INSERT INTO runs (uid, lane, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope,
                              traceparent, parent, scheduled_at, deadline, phase, reason, finished_at,
                              started_by, parameters, overrides, summary, placed_on, steps)
            SELECT gen_random_uuid(), n.lane, p_revision, now(), coalesce(n.due, p.due, now()), n.lost_after_ms, p_project, n.name,
                   n.labels, n.spec, n.scope, p.traceparent, n.parent, CASE WHEN n.due IS NULL THEN p.scheduled_at ELSE n.scheduled_at END,
                   CASE WHEN n.due IS NULL THEN p.deadline ELSE n.deadline END,
                   coalesce(m.phase, 'Queued'), m.reason, CASE m.action WHEN 'add_ended' THEN now() END,
                   coalesce(p.started_by, (n.note).started_by), coalesce((n.note).parameters, p.parameters), p.overrides,
                   (n.note).summary, (n.note).placed_on, (n.note).steps
            FROM (SELECT) one LEFT JOIN runs p ON p.id = n.parent RETURNING * INTO r;
            v_changes := v_changes || ROW('ADDED', resource_of(r), NULL, NULL)::change;
            CONTINUE WHEN m.action = 'add_ended';
            INSERT INTO owned_runs
            VALUES (r.id, p_project, m.owner_kind, m.owner, m.action = 'add_held', m.awaited, n.machine, n.check_at, n.step, n.item);
            IF m.action = 'add' THEN
                PERFORM enqueue(r.id);
            END IF;
        WHEN 'release' THEN
            UPDATE owned_runs SET held = false WHERE run = m.run AND held;
            CONTINUE WHEN NOT FOUND;
            PERFORM enqueue(m.run);
            -- The reason said why it was held.
            FOR r IN UPDATE runs SET reason = NULL, revision = p_revision WHERE id = m.run AND attempt = 0 AND reason IS NOT NULL RETURNING * LOOP
                v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
            END LOOP;
        WHEN 'hold' THEN
            DELETE FROM queue WHERE (lane, due, run) = (SELECT lane, due, id FROM runs WHERE id = m.run);
            IF FOUND THEN
                UPDATE owned_runs SET held = true WHERE run = m.run;
            END IF;
        WHEN 'stop' THEN
            v_changes := v_changes || stop_run(p_revision, m.run, m.reason);
        WHEN 'stop_all' THEN
            FOR v_run IN SELECT run FROM owned_runs WHERE (owner_kind, owner, project) = (m.owner_kind, m.owner, p_project) LOOP
                v_changes := v_changes || stop_run(p_revision, v_run, m.reason);
            END LOOP;
        WHEN 'end' THEN
            UPDATE owned_runs SET check_at = NULL WHERE run = m.run AND check_at IS NOT NULL;
            CONTINUE WHEN m.phase = 'Skipped' AND (SELECT attempt > 0 FROM runs WHERE id = m.run);
            v_changes := v_changes || end_waiting(p_revision, m.run, m.phase, m.reason);
        WHEN 'mark_late' THEN
            UPDATE owned_runs SET check_at = NULL WHERE run = m.run AND check_at IS NOT NULL;
            CONTINUE WHEN NOT FOUND;
            FOR r IN UPDATE runs SET late = true, revision = p_revision WHERE phase = 'Queued' AND attempt = 0 AND id = ANY(m.run || ARRAY(
                         SELECT run FROM owned_runs o WHERE (owner_kind, owner, project) = ('Run', m.run::text, p_project)
                           AND (SELECT worker_replica IS NULL FROM machines WHERE uid = o.machine)))
                     RETURNING * LOOP
                v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
            END LOOP;
        WHEN 'forget' THEN
            DELETE FROM owned_runs WHERE run = m.run;
        WHEN 'forget_stopped' THEN
            DELETE FROM owned_runs WHERE (owner_kind, owner, project) = (m.owner_kind, m.owner, p_project) AND NOT held AND NOT may_be_at_work(run);
        WHEN 'delete' THEN
            v_changes := v_changes || remove_runs(p_revision, ARRAY[m.run]);
        END CASE;
    END LOOP;
    RETURN v_changes;
END $$;
