-- A hook. Starts to read the project's feed for alerts, and tries the rule's postponed alerts again.
CREATE OR REPLACE FUNCTION on_alert_rule_applied(p_project text, p_revision bigint, c change, p_unused text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO alert_cursors SELECT name, revision, tag FROM projects WHERE name = p_project ON CONFLICT DO NOTHING;
    UPDATE outbox SET next_at = now()
    WHERE NOT claimed AND (project, rule) = (p_project, (c.resource).name) AND next_at > now() + interval '30 seconds';
    RETURN '{}';
END $$;
