-- What the safe defaults need stored, and what older data must say in order to go on as before.

-- What the last `apply` said. Both are null while the resource is exactly that.
ALTER TABLE resources ADD applied_labels jsonb, ADD applied_spec text;
-- It needs a placement and has none, since no machine could take it when it was applied.
ALTER TABLE resources ADD unplaced boolean NOT NULL DEFAULT false;
CREATE INDEX resources_unplaced ON resources (project) WHERE unplaced;
ALTER TYPE apply_item ADD ATTRIBUTE applied_labels jsonb, ADD ATTRIBUTE applied_spec text, ADD ATTRIBUTE unplaced boolean;
ALTER TYPE planned_item ADD ATTRIBUTE applied_labels jsonb, ADD ATTRIBUTE applied_spec text, ADD ATTRIBUTE unplaced boolean;

-- A machine's labels may have come with its join, and `drained` from `drain`.
UPDATE resources SET applied_labels = '{}', applied_spec = (replace(spec, '\u0000', '\u0020')::jsonb - 'drained')::text
WHERE kind = 'Machine';

-- These went to any machine. jsonb cannot hold a zero byte, so it only reads a copy without them.
UPDATE resources SET applied_labels = labels, applied_spec = spec, spec = left(spec, -1) || ',"placement":{"anywhere":true}}'
WHERE CASE kind WHEN 'Job' THEN (SELECT s ? 'secrets' AND NOT s ?| '{placement,rollout}'
                                 FROM (SELECT replace(spec, '\u0000', '\u0020')::jsonb) parsed (s)) END;
-- A provider says so in its status: an edge that has not been replaced yet would stop serving one whose spec it cannot read.
UPDATE resources SET status = (replace(coalesce(nullif(status, ''), '{}'), '\u0000', '\u0020')::jsonb || '{"placement":{"anywhere":true}}')::text
WHERE CASE kind WHEN 'Provider' THEN NOT replace(spec, '\u0000', '\u0020')::jsonb ? 'placement' END;
UPDATE runs SET spec = left(spec, -1) || ',"placement":{"anywhere":true}}'
WHERE CASE WHEN phase IN ('Queued', 'Running') THEN (
    SELECT s ? 'secrets' AND NOT s ?| '{placement,rollout}' FROM (SELECT replace(spec, '\u0000', '\u0020')::jsonb) parsed (s)) END;

-- How the stored stdout of its last attempt compares with what that wrote: Whole, Masked, Cut or Removed.
ALTER TABLE runs ADD stdout text;
ALTER TYPE ending ADD ATTRIBUTE stdout text;

-- What each run's output takes, for its project's budget.
CREATE TABLE log_sizes (
    project text COLLATE "C" NOT NULL,
    run     bigint NOT NULL,
    bytes   bigint NOT NULL,
    PRIMARY KEY (project, run)
) WITH (fillfactor = 70);
CREATE INDEX log_sizes_by_run ON log_sizes (run);
INSERT INTO log_sizes SELECT r.project, l.run, sum(octet_length(l.data) + 64) FROM logs l JOIN runs r ON r.id = l.run GROUP BY 1, 2;

-- However many runs of a job are held, the first of them and those that are not are found at once.
DROP INDEX scheduled_runs_held;
CREATE INDEX scheduled_runs_held ON scheduled_runs (project, job, run) WHERE held;
CREATE INDEX scheduled_runs_released ON scheduled_runs (project, job, run) WHERE NOT held;

-- `held` is set by a restore: it may have been revoked since the backup, and is refused until an owner confirms.
ALTER TABLE tokens ADD providers text[] NOT NULL DEFAULT '{}', ADD held boolean NOT NULL DEFAULT false;
CREATE INDEX tokens_by_age ON tokens (project, created_at, id) WHERE parent IS NULL;
CREATE INDEX tokens_held ON tokens (id) WHERE held;
ALTER TABLE join_tokens
    ADD labels jsonb NOT NULL DEFAULT '{}', ADD allowed_labels text[] NOT NULL DEFAULT '{}', ADD held boolean NOT NULL DEFAULT false;
ALTER TABLE machines
    ADD held boolean NOT NULL DEFAULT false,
    -- The process that has, or last had, the worker's session.
    ADD instance bytea,
    -- When another process asked for that session, and whether its holder has spoken since.
    ADD challenged_at timestamptz,
    ADD answered boolean NOT NULL DEFAULT false,
    -- The latest processes that were refused as clones.
    ADD clones bytea[] NOT NULL DEFAULT '{}';
CREATE INDEX machines_held ON machines (uid) WHERE held;
ALTER TYPE session_change ADD ATTRIBUTE instance bytea, ADD ATTRIBUTE answers bigint;
DROP FUNCTION change_sessions;

-- A project that was made under a deleted one's name showed that one's tokens, usage and feed.
CREATE TEMPORARY TABLE begun ON COMMIT DROP AS SELECT name, created_at FROM resources WHERE (project, kind) = ('default', 'Project');
UPDATE usage u SET project = u.project || '@0' FROM begun b, tokens t
WHERE u.project = b.name AND (t.id, t.project) = (u.token, b.name) AND t.created_at < b.created_at;
UPDATE tokens t SET project = project || '@0' FROM begun b WHERE t.project = b.name AND t.created_at < b.created_at;
DELETE FROM feed f USING begun b WHERE f.project = b.name AND f.at < b.created_at;

-- A token that expires ends its streams, as one that is revoked does.
CREATE INDEX tokens_expiring ON tokens (expires_at) WHERE parent IS NULL AND expires_at IS NOT NULL;

-- A replica is sending it, until `next_at`.
ALTER TABLE outbox ADD claimed boolean NOT NULL DEFAULT false;
-- The targets that have asked for fewer alerts, and have taken none since.
CREATE TABLE paused_targets (
    project  text NOT NULL,
    -- The SHA-256 of its JSON.
    target   bytea NOT NULL,
    until    timestamptz NOT NULL,
    refusals integer NOT NULL DEFAULT 1,
    PRIMARY KEY (project, target)
);
