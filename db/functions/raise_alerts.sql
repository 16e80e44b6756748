CREATE OR REPLACE FUNCTION raise_alerts(p_project text, p_version bigint, p_revision bigint, p_tag bigint, p_troubles trouble[], p_notices notice[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE alert_cursors SET revision = p_revision, tag = p_tag, version = DEFAULT WHERE (project, version) = (p_project, p_version);
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM troubles WHERE project = p_project AND subject = ANY(ARRAY(SELECT subject FROM unnest(p_troubles)));
    INSERT INTO troubles SELECT p_project, subject, events FROM unnest(p_troubles) WHERE events <> '[]';
    INSERT INTO outbox (project, rule, lane, target, alert)
    SELECT p_project, rule, lane, target, alert FROM unnest(p_notices) WITH ORDINALITY ORDER BY ordinality;
END $$;
