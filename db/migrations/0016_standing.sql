-- What machines do by themselves: their standing orders, what they report, and what comes of that.

-- `trouble` is what it last said to be wrong with its orders.
ALTER TABLE machines ADD facts jsonb, ADD trouble text;
ALTER TABLE join_tokens ADD replaces uuid, ADD replaces_name text NOT NULL DEFAULT '';

-- The projects that have daemons, jobs that machines fire, or upgrades.
CREATE TABLE standing_projects (
    project text COLLATE "C" PRIMARY KEY,
    -- A round counts only if it was decided at this version.
    version uuid NOT NULL DEFAULT gen_random_uuid(),
    -- What the rounds remember, as JSON.
    memory  text NOT NULL DEFAULT '{}'
);

-- Each version of a job or a daemon that some machine has, or may still record a run of.
CREATE TABLE standing_versions (
    project text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    name    text NOT NULL,
    labels  jsonb NOT NULL,
    spec    text NOT NULL,
    PRIMARY KEY (project, version)
);

CREATE TABLE standing (
    machine     uuid PRIMARY KEY,
    -- What its orders are made of, as JSON.
    posting     text NOT NULL DEFAULT '{}',
    -- An outrigger.v1.MachineReport.
    report      bytea,
    usage       text,
    reported_at timestamptz
) WITH (fillfactor = 50);

-- The runs that machines have fired, and have not recorded the end of.
CREATE TABLE fired_runs (
    run     bigint PRIMARY KEY,
    machine uuid NOT NULL,
    -- Why the machine is to stop it, and since when.
    stop    text,
    stop_at timestamptz
);
CREATE INDEX fired_runs_by_machine ON fired_runs (machine);

CREATE TABLE daemon_logs (
    daemon  uuid NOT NULL,
    machine uuid NOT NULL,
    start   bigint NOT NULL,
    -- The offset of the chunk's end.
    through bigint NOT NULL,
    stream  integer NOT NULL,
    data    bytea NOT NULL,
    PRIMARY KEY (daemon, machine, start, through)
);
CALL compress_cheaply('daemon_logs', 'data');

-- Troubles that last, such as a daemon that is down. A row stays a while after its end, for the alert of the recovery.
CREATE TABLE conditions (
    project text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,
    -- The machine whose reports decide it, or the nil UUID for the project's rounds.
    source  uuid NOT NULL,
    holds   boolean NOT NULL,
    since   timestamptz NOT NULL,
    -- What its alerts say, as JSON.
    detail  text NOT NULL,
    PRIMARY KEY (project, subject)
);
CREATE INDEX conditions_by_source ON conditions (source);

CREATE TYPE standing_version AS (version text, name text, labels jsonb, spec text);

-- `earlier` is as in `runs`. The chunks of its output are in four arrays of one length.
CREATE TYPE fired_run AS (
    name text, labels jsonb, spec text, scope text, scheduled_at timestamptz, phase text, reason text, exit_code integer,
    finished_at timestamptz, attempt integer, started_at timestamptz, earlier text, stdout text,
    attempts integer[], ends bigint[], streams integer[], chunks bytea[]
);

DROP FUNCTION IF EXISTS join_machine, place_runs;
