-- Schedules. A due time's run commits together with the step past that time, so each gives exactly one.

-- The jobs whose schedule is in force.
CREATE TABLE schedules (
    project text COLLATE "C" NOT NULL,
    job     text COLLATE "C" NOT NULL,
    scope   text NOT NULL,
    -- All that its due times depend on. When this changes, they are counted from then.
    timing  text NOT NULL,
    -- Every due time up to this has its run.
    after   timestamptz NOT NULL DEFAULT now(),
    -- When to look at it next.
    due     timestamptz NOT NULL DEFAULT now(),
    -- A firing counts only if it was decided at this version.
    version bigint NOT NULL DEFAULT random_tag(),
    PRIMARY KEY (project, job)
);
CREATE INDEX schedules_by_due ON schedules (due);

-- The runs of jobs that may not have stopped, also the ones started by hand. No index of `runs` could find them
-- without slowing each change of phase.
CREATE TABLE scheduled_runs (
    run      bigint PRIMARY KEY,
    project  text COLLATE "C" NOT NULL,
    job      text COLLATE "C" NOT NULL,
    -- It waits for the earlier ones to end.
    held     boolean NOT NULL DEFAULT false,
    -- When to see whether it has started.
    check_at timestamptz
);
CREATE INDEX scheduled_runs_by_job ON scheduled_runs (project, job, run);
CREATE INDEX scheduled_runs_held ON scheduled_runs (run) WHERE held;
CREATE INDEX scheduled_runs_to_check ON scheduled_runs (check_at) WHERE check_at IS NOT NULL;

-- A run that was cancelled without its machine may still be at work, until its lease ends.
CREATE FUNCTION may_be_at_work(p_run bigint) RETURNS boolean LANGUAGE sql STABLE
    RETURN (SELECT phase IN ('Queued', 'Running') FROM runs WHERE id = p_run) OR EXISTS (SELECT FROM leases WHERE run = p_run);

-- With no timing, the job has no due times from now on.
CREATE FUNCTION set_schedule(p_project text, p_job text, p_scope text, p_timing text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM schedules WHERE (project, job) = (p_project, p_job) AND timing IS DISTINCT FROM p_timing;
    INSERT INTO schedules (project, job, scope, timing) SELECT p_project, p_job, p_scope, p_timing WHERE p_timing IS NOT NULL
    ON CONFLICT (project, job) DO UPDATE SET scope = p_scope, due = excluded.due, version = excluded.version;
END $$;

-- `action` is start, hold, replace (stop the earlier runs, and hold) or skip. `due` is `at` with its jitter.
CREATE TYPE occurrence AS (name text, at timestamptz, due timestamptz, deadline timestamptz, action text, reason text);
CREATE TYPE firing AS (
    job text, version bigint, after timestamptz, due timestamptz, status text, template new_run, occurrences occurrence[]
);

CREATE FUNCTION fire_schedules(p_project text, p_firings firing[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_earlier bigint;
    v_rest runs;
    f firing;
    o occurrence;
    n new_run;
    r runs;
BEGIN
    FOREACH f IN ARRAY p_firings LOOP
        UPDATE schedules SET after = f.after, due = f.due, version = DEFAULT WHERE (project, job, version) = (p_project, f.job, f.version);
        CONTINUE WHEN NOT FOUND;
        DELETE FROM scheduled_runs WHERE (project, job) = (p_project, f.job) AND NOT may_be_at_work(run);

        n := f.template;
        FOREACH o IN ARRAY f.occurrences LOOP
            IF o.action = 'replace' THEN
                FOR v_earlier IN SELECT run FROM scheduled_runs WHERE (project, job) = (p_project, f.job) LOOP
                    v_changes := v_changes || stop_run(v_revision, v_earlier, 'replaced by run ' || o.name);
                END LOOP;
            END IF;
            SELECT o.name, o.at, o.due, o.deadline, o.reason, CASE o.action WHEN 'skip' THEN 'Skipped' END
            INTO n.name, v_rest.scheduled_at, v_rest.due, v_rest.deadline, v_rest.reason, v_rest.phase;
            r := make_run(p_project, v_revision, n, v_rest);
            v_changes := v_changes || ROW('ADDED', resource_of(r), NULL, NULL)::change;
            CONTINUE WHEN o.action = 'skip';
            INSERT INTO scheduled_runs VALUES (r.id, p_project, f.job, o.action <> 'start', coalesce(o.deadline, o.due + interval '5 minutes'));
            IF o.action = 'start' THEN
                PERFORM enqueue(r.id);
            END IF;
        END LOOP;
        v_changes := v_changes || set_status(p_project, v_revision, 'Job', f.job, f.status);
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;

-- Releases held runs, and looks at those whose time to start is up. One that has not started ends Skipped if it has a
-- deadline, and is marked late if it has none, as is a rollout's child whose machine is off.
CREATE FUNCTION advance_scheduled(p_project text, p_release bigint[], p_check bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_run bigint;
    r runs;
BEGIN
    FOR v_run IN UPDATE scheduled_runs SET check_at = NULL WHERE run = ANY(p_check) AND check_at IS NOT NULL RETURNING run LOOP
        FOR r IN UPDATE runs SET late = true, revision = v_revision
                 WHERE phase = 'Queued' AND attempt = 0 AND deadline IS NULL AND id = ANY(ARRAY(
                     SELECT run FROM children c WHERE parent = v_run AND (SELECT worker_replica IS NULL FROM machines WHERE uid = c.machine)))
                 RETURNING * LOOP
            v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
        END LOOP;
        SELECT * INTO r FROM runs WHERE id = v_run AND phase = 'Queued' AND attempt = 0;
        CONTINUE WHEN NOT FOUND;
        IF r.deadline IS NULL THEN
            UPDATE runs SET late = true, revision = v_revision WHERE id = v_run RETURNING * INTO r;
            v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
        ELSE
            v_changes := v_changes || end_waiting(v_revision, v_run, 'Skipped', 'it had not started by its startDeadline');
        END IF;
    END LOOP;
    FOR v_run IN UPDATE scheduled_runs SET held = false WHERE run = ANY(p_release) AND held RETURNING run LOOP
        PERFORM enqueue(v_run);
        UPDATE runs SET reason = NULL, revision = v_revision WHERE id = v_run RETURNING * INTO r;
        v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
