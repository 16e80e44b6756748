-- A hook. Drops the schedule and the troubles of a job or a workflow, and cancels its runs that wait.
CREATE OR REPLACE FUNCTION on_scheduled_deleted(p_project text, p_revision bigint, c change, p_reason text) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    r resource := c.resource;
BEGIN
    DELETE FROM schedules WHERE (project, job, kind) = (p_project, r.name, r.kind);
    DELETE FROM troubles WHERE project = p_project AND starts_with(subject || '/', lower(r.kind) || '/' || r.name || '/');
    RETURN cancel_waiting_runs(p_project, p_revision, r.kind, r.name, p_reason, NULL);
END $$;
