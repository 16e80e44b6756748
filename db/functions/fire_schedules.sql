-- A due time's run commits together with the step past that time, so each due time gives exactly one run.
CREATE OR REPLACE FUNCTION fire_schedules(p_project text, p_firings firing[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    f firing;
BEGIN
    FOREACH f IN ARRAY p_firings LOOP
        UPDATE schedules SET after = f.after, due = f.due, version = DEFAULT WHERE (project, job, version) = (p_project, f.job, f.version);
        CONTINUE WHEN NOT FOUND;
        v_changes := v_changes || move_runs(p_project, v_revision, f.moves);
        v_changes := v_changes || set_status(p_project, v_revision, 'Job', f.job, f.status);
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
