-- A hook. Stores the job's schedule. With no timing, the job has no due times from now on.
CREATE OR REPLACE FUNCTION on_job_applied(p_project text, p_revision bigint, c change, p_timing text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM schedules WHERE (project, job) = (p_project, (c.resource).name) AND timing IS DISTINCT FROM p_timing;
    INSERT INTO schedules (project, job, scope, timing) SELECT p_project, (c.resource).name, (c.resource).scope, p_timing WHERE p_timing IS NOT NULL
    ON CONFLICT (project, job) DO UPDATE SET scope = excluded.scope, due = excluded.due, version = excluded.version;
    RETURN '{}';
END $$;
