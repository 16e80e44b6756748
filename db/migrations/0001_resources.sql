-- Projects, resources and the feed.
--
-- Every write that enters the feed is one call of a function that begins with next_revision, which locks the
-- project's counter, and ends with append_feed. So revisions follow commit order, and have no holes.
--
-- Specs and statuses are text, because jsonb refuses \u0000 and rewrites numbers.

CREATE TABLE projects (
    name     text COLLATE "C" PRIMARY KEY,
    revision bigint NOT NULL DEFAULT 0,
    -- That of the feed row at `revision`.
    tag      bigint NOT NULL DEFAULT 0,
    -- The row outlives its project, so that a new one of the same name does not repeat revisions.
    deleted  boolean NOT NULL DEFAULT false
) WITH (fillfactor = 10);

-- Every kind but Run.
CREATE TABLE resources (
    project    text COLLATE "C" NOT NULL,
    kind       text COLLATE "C" NOT NULL,
    cluster    text COLLATE "C" NOT NULL,
    namespace  text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    uid        uuid NOT NULL,
    labels     jsonb NOT NULL,
    generation bigint NOT NULL,
    revision   bigint NOT NULL,
    created_at timestamptz NOT NULL,
    spec       text NOT NULL,
    status     text NOT NULL,
    -- The cluster that its events carry.
    location   text NOT NULL,
    -- The cluster that it is confined to, whose tokens may change it.
    scope      text NOT NULL,
    PRIMARY KEY (project, kind, cluster, namespace, name)
);
-- Only kinds with a cluster in their key are looked up by part of it.
CREATE INDEX resources_by_name ON resources (name, kind) WHERE cluster <> '';

-- A resource of any kind, as it is read.
CREATE TYPE resource AS (
    kind text, cluster text, namespace text, name text, uid uuid, labels jsonb, generation bigint, revision bigint,
    created_at timestamptz, spec text, status text, location text, scope text
);

-- `op` is ADDED, MODIFIED or DELETED. The previous values are null where they did not change.
CREATE TYPE change AS (op text, resource resource, previous_labels jsonb, previous_location text);

CREATE TABLE feed (
    project  text COLLATE "C" NOT NULL,
    revision bigint NOT NULL,
    -- Random, so that a cursor from a history that a restore replaced is known as such.
    tag      bigint NOT NULL,
    at       timestamptz NOT NULL,
    kinds    text[] NOT NULL,
    size     integer NOT NULL,
    changes  change[] NOT NULL,
    PRIMARY KEY (project, revision)
);

-- No service may update or delete a row of this table.
CREATE TABLE audit (
    id      bigint GENERATED ALWAYS AS IDENTITY,
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    project text COLLATE "C" NOT NULL,
    actor   text NOT NULL,
    action  text NOT NULL,
    targets text[] NOT NULL DEFAULT '{}',
    refused boolean NOT NULL DEFAULT false,
    detail  text NOT NULL DEFAULT '',
    PRIMARY KEY (project, id)
);

-- The default compression, pglz, costs more than the rest of a write.
CREATE PROCEDURE compress_cheaply(p_table regclass, p_column name) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s ALTER COLUMN %I SET COMPRESSION lz4', p_table, p_column);
EXCEPTION WHEN feature_not_supported THEN
    EXECUTE format('ALTER TABLE %s ALTER COLUMN %I SET STORAGE EXTERNAL', p_table, p_column);
END $$;
CALL compress_cheaply('feed', 'changes');
CALL compress_cheaply('resources', 'spec');

CREATE FUNCTION random_tag() RETURNS bigint LANGUAGE sql VOLATILE
    RETURN (random() * 9007199254740991)::bigint;

CREATE FUNCTION rfc3339(t timestamptz) RETURNS text LANGUAGE sql STABLE
    RETURN to_char(t AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

CREATE FUNCTION resource_of(r resources) RETURNS resource LANGUAGE sql STABLE
    RETURN ROW(r.kind, r.cluster, r.namespace, r.name, r.uid, r.labels, r.generation, r.revision, r.created_at,
               r.spec, r.status, r.location, r.scope)::resource;

-- Locks the project's counter, and gives the revision that this transaction's changes will have.
CREATE FUNCTION next_revision(p_project text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint;
BEGIN
    SELECT revision + 1 INTO v_revision FROM projects WHERE name = p_project AND NOT deleted FOR UPDATE;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = format('project %s does not exist', p_project);
    END IF;
    RETURN v_revision;
END $$;

CREATE FUNCTION write_feed(p_project text, p_changes change[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH head AS (
        UPDATE projects SET revision = revision + 1, tag = random_tag() WHERE name = p_project RETURNING revision, tag
    )
    INSERT INTO feed
    SELECT p_project, revision, tag, now(), ARRAY(SELECT DISTINCT (c.resource).kind FROM unnest(p_changes) c),
           pg_column_size(p_changes), p_changes
    FROM head;
END $$;

-- A write that changed nothing takes no revision.
CREATE FUNCTION append_feed(p_project text, p_changes change[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(p_changes) > 0 THEN
        PERFORM write_feed(p_project, p_changes);
    END IF;
END $$;

-- A project's feed starts with an empty row, so that every cursor has a row to name.
CREATE FUNCTION open_project(p_project text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO projects (name) VALUES (p_project) ON CONFLICT (name) DO UPDATE SET deleted = false;
    PERFORM write_feed(p_project, '{}');
END $$;

-- Makes those of these clusters that are not there yet.
CREATE FUNCTION use_clusters(p_project text, p_revision bigint, p_clusters text[]) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
BEGIN
    WITH made AS (
        INSERT INTO resources AS r
        SELECT p_project, 'Cluster', '', '', c, gen_random_uuid(), '{}', 1, p_revision, now(), '{}', '{}', '', c
        FROM unnest(p_clusters) c
        ON CONFLICT DO NOTHING
        RETURNING ROW('ADDED', resource_of(r), NULL, NULL)::change AS change
    )
    SELECT ARRAY(SELECT change FROM made) INTO v_changes;
    RETURN v_changes;
END $$;

-- Sets the status of a resource that has no cluster in its key. Gives no change if it had that status.
CREATE FUNCTION set_status(p_project text, p_revision bigint, p_kind text, p_name text, p_status text) RETURNS change[]
LANGUAGE plpgsql AS $$
DECLARE
    v_changes change[];
BEGIN
    UPDATE resources r SET status = p_status, revision = p_revision
    WHERE (project, kind, cluster, namespace, name) = (p_project, p_kind, '', '', p_name) AND status <> p_status
    RETURNING ARRAY[ROW('MODIFIED', resource_of(r), NULL, NULL)::change] INTO v_changes;
    RETURN coalesce(v_changes, '{}');
END $$;

SELECT open_project('default');
INSERT INTO resources
VALUES ('default', 'Project', '', '', 'default', gen_random_uuid(), '{}', 1, 1, now(), '{}', '{}', '', '');
