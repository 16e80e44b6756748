-- A hook. Drops the rule's unsent alerts. After a project's last rule, its feed is no longer read for alerts.
CREATE OR REPLACE FUNCTION on_alert_rule_deleted(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM outbox WHERE (project, rule) = (p_project, (c.resource).name);
    IF NOT EXISTS (SELECT FROM resources WHERE (project, kind) = (p_project, (c.resource).kind)) THEN
        DELETE FROM alert_cursors WHERE project = p_project;
        DELETE FROM troubles WHERE project = p_project;
    END IF;
    RETURN '{}';
END $$;
