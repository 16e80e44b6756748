CREATE OR REPLACE FUNCTION fire_schedules(p_project text, p_firings firing[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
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
        DELETE FROM scheduled_runs WHERE (project, job) = (p_project, f.job) AND NOT held AND NOT may_be_at_work(run);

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
