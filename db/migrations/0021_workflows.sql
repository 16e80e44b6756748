-- Workflows, and what runs leave: outputs and artifacts.

-- The statuses of a workflow's steps, as JSON. Only a workflow's run has them.
ALTER TABLE runs ADD steps text;
ALTER TYPE note ADD ATTRIBUTE steps text;
CREATE INDEX runs_by_workflow ON runs ((labels ->> 'outrigger.dev/workflow'), id) WHERE steps IS NOT NULL;

-- `job` is the name of a resource of this kind.
ALTER TABLE schedules ADD kind text COLLATE "C" NOT NULL DEFAULT 'Job', DROP CONSTRAINT schedules_pkey, ADD PRIMARY KEY (project, job, kind);

-- Of a step's run: the step's place in its workflow, and the number of its item.
ALTER TABLE owned_runs ADD step integer, ADD item integer;
CREATE INDEX owned_runs_of_steps ON owned_runs (project) WHERE step IS NOT NULL;
ALTER TYPE new_run ADD ATTRIBUTE step integer, ADD ATTRIBUTE item integer;

-- The runs of workflows that are not held, until none of their steps can be at work.
CREATE TABLE workflows (
    run       bigint PRIMARY KEY,
    project   text COLLATE "C" NOT NULL,
    -- A move counts only if it was decided at this version.
    version   bigint NOT NULL DEFAULT 0,
    -- When to look at it, though none of its runs has changed.
    due       timestamptz DEFAULT '-infinity',
    -- How many of its runs were Running at the last look.
    running   integer NOT NULL DEFAULT 0,
    -- Why it was cancelled.
    stop      text,
    -- It holds its concurrency key from then on.
    began_at  timestamptz,
    key       text,
    key_limit bigint
) WITH (fillfactor = 50);
CREATE INDEX workflows_by_key ON workflows (project, key) WHERE key IS NOT NULL AND began_at IS NOT NULL;

-- One for each run of a step that has made an attempt and has ended. It lasts as long as the workflow's run.
CREATE TABLE step_results (
    run       bigint NOT NULL,
    step      text COLLATE "C" NOT NULL,
    -- The item's number, the machine's name, or empty.
    part      text COLLATE "C" NOT NULL,
    succeeded boolean NOT NULL,
    -- JSON, as its worker sent it.
    outputs   bytea,
    PRIMARY KEY (run, step, part)
);

-- An artifact's blob has a name of its own in `digest`, so that knowing a file's digest never gives the file.
-- With a `place`, its parts are objects in that folder of the bucket, and `blob_parts.data` has their names.
ALTER TABLE blobs ADD is_artifact boolean NOT NULL DEFAULT false, ADD place text;

CREATE TABLE artifacts (
    -- The run that it lasts as long as: the workflow's or the rollout's, or else its maker.
    run        bigint NOT NULL,
    path       text COLLATE "C" NOT NULL,
    project    text COLLATE "C" NOT NULL,
    maker      bigint NOT NULL,
    -- These two are as in `step_results`, and lead its path.
    step       text COLLATE "C" NOT NULL,
    part       text COLLATE "C" NOT NULL,
    bytes      bigint NOT NULL,
    digest     text NOT NULL,
    executable boolean NOT NULL,
    -- From the end of `run`.
    keep_ms    bigint,
    -- Null if it is empty, or has expired.
    blob       bigint REFERENCES blobs,
    PRIMARY KEY (run, path)
);
CREATE INDEX artifacts_by_maker ON artifacts (maker);
CREATE INDEX artifacts_by_blob ON artifacts (blob);

CREATE TYPE step_run AS (
    run bigint, step integer, item integer, phase text, reason text, has_started boolean, deadline timestamptz, stopping boolean
);
CREATE TYPE ended_step AS (run bigint, step text, part text);
-- With `resumes`, it gets the results of that run's `kept` steps that succeeded.
CREATE TYPE workflow_move AS (
    moves run_move[], ended ended_step[], steps text, phase text, reason text, due timestamptz, running integer,
    key text, key_limit bigint, resumes bigint, kept text[]
);

-- Its result gains a column.
DROP FUNCTION IF EXISTS record_reports;
