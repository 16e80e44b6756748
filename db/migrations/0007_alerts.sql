-- Alerts. Control reads them off the feed, so a run's end costs nothing more, and none is missed or raised twice.

-- How far each project that has an AlertRule has been read.
CREATE TABLE alert_cursors (
    project  text COLLATE "C" PRIMARY KEY,
    revision bigint NOT NULL,
    tag      bigint NOT NULL,
    -- Alerts count only if they were decided at this version.
    version  bigint NOT NULL DEFAULT random_tag()
);

-- What has gone wrong and not recovered. A subject is `machine/NAME`, `job/NAME` or `job/NAME/MACHINE`.
CREATE TABLE troubles (
    project text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,
    events  jsonb NOT NULL,
    PRIMARY KEY (project, subject)
);

CREATE TABLE outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project    text NOT NULL,
    rule       text NOT NULL,
    -- One subject at one target. Its alerts go in order, so that a recovery never overtakes its failure.
    lane       text NOT NULL,
    target     text NOT NULL,
    alert      text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    attempts   integer NOT NULL DEFAULT 0,
    next_at    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX outbox_by_lane ON outbox (lane, id);

-- One with no events is over.
CREATE TYPE trouble AS (subject text, events jsonb);
CREATE TYPE notice AS (rule text, lane text, target text, alert text);

CREATE FUNCTION raise_alerts(p_project text, p_version bigint, p_revision bigint, p_tag bigint, p_troubles trouble[], p_notices notice[])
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
