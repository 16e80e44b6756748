-- People and their roles, and what the history of runs needs.

-- A token with no role has what bindings give its person. `sign_in` is the hash of the nonce, so that none is used twice.
ALTER TABLE tokens
    ADD email text COLLATE "C" NOT NULL DEFAULT '', ADD groups text[] NOT NULL DEFAULT '{}', ADD sign_in text, ADD used_at timestamptz;
CREATE UNIQUE INDEX tokens_by_sign_in ON tokens (sign_in) WHERE sign_in IS NOT NULL;
CREATE INDEX tokens_by_person ON tokens (email, project) WHERE email <> '' AND parent IS NULL;

ALTER TABLE projects
    -- The revision of the last change of a Role or a RoleBinding.
    ADD policy bigint NOT NULL DEFAULT 0,
    -- Its bindings came from a backup, and let nobody sign in until an owner confirms the restore.
    ADD bindings_held boolean NOT NULL DEFAULT false;

-- Sign-ins that a terminal has begun.
CREATE TABLE device_codes (
    user_code  text COLLATE "C" PRIMARY KEY,
    -- The SHA-256 of the terminal's secret.
    digest     bytea NOT NULL UNIQUE,
    project    text NOT NULL,
    address    text NOT NULL,
    -- What came of it in the browser, as JSON.
    outcome    text,
    expires_at timestamptz NOT NULL
);

-- Receipts before `sequence` have been pruned. No service may write this, so none can explain a gap away.
CREATE TABLE receipt_cuts (
    project   text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    cluster   text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    sequence  bigint NOT NULL,
    PRIMARY KEY (project, name, cluster, namespace)
);
CREATE INDEX audit_by_time ON audit (project, at);

ALTER TABLE runs
    ADD started_by text,
    -- These two are JSON.
    ADD parameters text,
    ADD overrides text,
    -- What the audit log says when it is given to a machine. Without one, it says nothing.
    ADD summary text,
    -- The machine that its placement names.
    ADD placed_on text,
    -- An index of `phase` would slow every change of it. This changes only for the few that do not succeed.
    ADD mishap text GENERATED ALWAYS AS (CASE WHEN phase NOT IN ('Queued', 'Running', 'Succeeded') THEN phase END) STORED;
UPDATE runs SET placed_on = replace(spec, '\u0000', '\u0020')::json #>> '{placement,machine}' WHERE machine IS NULL;
CREATE INDEX runs_by_mishap ON runs (mishap, id) WHERE mishap IS NOT NULL;
CREATE INDEX runs_by_time ON runs (coalesce(scheduled_at, created_at));

-- `detail` and `job` are for the audit log. The rest are columns of `runs`.
CREATE TYPE note AS (detail text, job text, started_by text, parameters text, overrides text, summary text, placed_on text);
-- `note` is an index of the call's notes. With a `seen_generation`, that and the labels must be as seen; 0 is for none stored.
ALTER TYPE apply_item ADD ATTRIBUTE note integer, ADD ATTRIBUTE seen_generation bigint, ADD ATTRIBUTE seen_labels jsonb;
ALTER TYPE run_item ADD ATTRIBUTE note integer, ADD ATTRIBUTE seen_generation bigint, ADD ATTRIBUTE seen_labels jsonb;
ALTER TYPE planned_item ADD ATTRIBUTE note integer;
ALTER TYPE new_run ADD ATTRIBUTE note note;
ALTER TYPE fired_run ADD ATTRIBUTE note note, ADD ATTRIBUTE times bigint[];

-- When a chunk's first byte was written, in milliseconds since 1970. It is 0 for what was stored before.
ALTER TABLE logs ADD written_ms bigint NOT NULL DEFAULT 0;
ALTER TABLE daemon_logs ADD written_ms bigint NOT NULL DEFAULT 0;
ALTER TYPE output ADD ATTRIBUTE written_ms bigint;
