-- A due time's run commits together with the step past that time, so each due time gives exactly one run.
CREATE OR REPLACE FUNCTION fire_schedules(p_project text, p_kind text, p_firings firing[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    f firing;
BEGIN
    FOREACH f IN ARRAY p_firings LOOP
        UPDATE schedules SET after = f.after, due = f.due, version = DEFAULT
        WHERE (project, job, kind, version) = (p_project, f.job, p_kind, f.version);
        CONTINUE WHEN NOT FOUND;
        v_changes := v_changes || move_runs(p_project, v_revision, f.moves);
        v_changes := v_changes || set_status(p_project, v_revision, p_kind, f.job, f.status);
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
