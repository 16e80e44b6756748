-- A hook, for a job that machines fire. Control has no due times for it.
CREATE OR REPLACE FUNCTION on_machine_job_applied(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN on_scheduled_applied(p_project, p_revision, c, NULL) || on_standing_applied(p_project, p_revision, c, NULL);
END $$;
