-- Makes or updates the runs that a machine has fired. A run's name stands for its machine and its due time, so each is made
-- once. Only the machine's own runs, whose end it has not recorded, can be added to. Gives the ids of those.
CREATE OR REPLACE FUNCTION record_fired(p_project text, p_machine uuid, p_runs fired_run[]) RETURNS bigint[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_ids bigint[] := '{}';
    v_id bigint;
    v_op text;
    f fired_run;
    m machines;
    r runs;
BEGIN
    SELECT * INTO STRICT m FROM machines WHERE uid = p_machine;
    FOREACH f IN ARRAY p_runs LOOP
        INSERT INTO runs (uid, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope, scheduled_at, phase,
                          started_by, parameters, placed_on)
        VALUES (gen_random_uuid(), v_revision, now(), f.scheduled_at, 0, p_project, f.name, f.labels, f.spec, f.scope, f.scheduled_at, 'Running',
                (f.note).started_by, (f.note).parameters, (f.note).placed_on)
        ON CONFLICT (name, project) DO NOTHING RETURNING id INTO v_id;
        v_op := CASE WHEN FOUND THEN 'ADDED' ELSE 'MODIFIED' END;
        IF FOUND THEN
            INSERT INTO fired_runs VALUES (v_id, p_machine);
            INSERT INTO audit (project, actor, action, targets, detail)
            SELECT p_project, (f.note).started_by, 'run', ARRAY['run/' || f.name, 'job/' || (f.note).job, 'machine/' || m.name], (f.note).summary
            WHERE f.phase <> 'Skipped';
        ELSE
            SELECT run INTO v_id FROM fired_runs WHERE machine = p_machine AND run = (SELECT id FROM runs WHERE (name, project) = (f.name, p_project));
            CONTINUE WHEN NOT FOUND;
        END IF;
        v_ids := v_ids || v_id;

        PERFORM append_output(p_project, v_id, false, f.attempts, f.ends, f.streams, f.chunks, f.times);

        FOR r IN UPDATE runs SET phase = f.phase, reason = f.reason, exit_code = f.exit_code, finished_at = f.finished_at,
                     -- A machine whose disk was full may have forgotten attempts that it has told of.
                     attempt = greatest(attempt, f.attempt), started_at = CASE WHEN f.attempt < attempt THEN started_at ELSE f.started_at END,
                     earlier = CASE WHEN f.attempt < attempt THEN earlier ELSE f.earlier END, stdout = f.stdout, machine = m.name, cluster = m.cluster, revision = v_revision
                 WHERE id = v_id AND phase = 'Running'
                   AND (v_op = 'ADDED' OR (phase, reason, attempt, started_at) IS DISTINCT FROM (f.phase, f.reason, f.attempt, f.started_at))
                 RETURNING * LOOP
            v_changes := v_changes || ROW(v_op, resource_of(r), NULL, NULL)::change;
        END LOOP;
        DELETE FROM fired_runs WHERE run = v_id AND f.phase <> 'Running';
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    RETURN v_ids;
END $$;
