-- With no timing, the job has no due times from now on.
CREATE OR REPLACE FUNCTION set_schedule(p_project text, p_job text, p_scope text, p_timing text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM schedules WHERE (project, job) = (p_project, p_job) AND timing IS DISTINCT FROM p_timing;
    INSERT INTO schedules (project, job, scope, timing) SELECT p_project, p_job, p_scope, p_timing WHERE p_timing IS NOT NULL
    ON CONFLICT (project, job) DO UPDATE SET scope = p_scope, due = excluded.due, version = excluded.version;
END $$;
