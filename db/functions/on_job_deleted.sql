-- A hook. Drops the job's schedule and its troubles, and cancels its runs that wait.
CREATE OR REPLACE FUNCTION on_job_deleted(p_project text, p_revision bigint, c change, p_reason text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM schedules WHERE (project, job) = (p_project, (c.resource).name);
    DELETE FROM troubles WHERE project = p_project AND starts_with(subject || '/', 'job/' || (c.resource).name || '/');
    RETURN cancel_waiting_runs(p_project, p_revision, (c.resource).kind, (c.resource).name, p_reason, NULL);
END $$;
