-- A hook. Stores the schedule of a job or a workflow. With no timing, it has no due times from now on.
CREATE OR REPLACE FUNCTION on_scheduled_applied(p_project text, p_revision bigint, c change, p_timing text) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    r resource := c.resource;
BEGIN
    DELETE FROM schedules WHERE (project, job, kind) = (p_project, r.name, r.kind) AND timing IS DISTINCT FROM p_timing;
    INSERT INTO schedules (project, job, kind, scope, timing) SELECT p_project, r.name, r.kind, r.scope, p_timing WHERE p_timing IS NOT NULL
    ON CONFLICT (project, job, kind) DO UPDATE SET scope = excluded.scope, due = excluded.due, version = excluded.version;
    RETURN '{}';
END $$;
