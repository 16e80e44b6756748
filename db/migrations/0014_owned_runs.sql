-- One table for the runs that something owns, writes that name no kind, and the range of schemas that a service accepts.

-- `migrate` fills these in the newest row. `works_with` is the oldest schema version whose programs can still use the
-- database. `grants` has what each role was given, so that an older service can tell a newer release's grant from a stray one.
ALTER TABLE migrations ADD works_with integer, ADD grants jsonb;

-- The runs that a job, a rollout or an architecture has made and still watches. No index of `runs` could find them without
-- slowing each change of phase.
CREATE TABLE owned_runs (
    run        bigint PRIMARY KEY,
    project    text COLLATE "C" NOT NULL,
    owner_kind text COLLATE "C" NOT NULL,
    -- A Job's name, a parent Run's id, or an Architecture's uid.
    owner      text COLLATE "C" NOT NULL,
    -- It is in no queue until its owner releases it.
    held       boolean NOT NULL DEFAULT false,
    -- The row stays after the run has ended, until its owner has seen that and forgets it.
    awaited    boolean NOT NULL DEFAULT false,
    -- The one machine that it is for, if its owner chose one.
    machine    uuid,
    -- When to see whether it has started.
    check_at   timestamptz
);
CREATE INDEX owned_runs_by_owner ON owned_runs (owner_kind, owner, project, run);
-- However many runs of an owner are held, the first of them and those that are not are found at once.
CREATE INDEX owned_runs_held ON owned_runs (owner_kind, owner, project, run) WHERE held;
CREATE INDEX owned_runs_released ON owned_runs (owner_kind, owner, project, run) WHERE NOT held;
CREATE INDEX owned_runs_to_check ON owned_runs (check_at) WHERE check_at IS NOT NULL;

INSERT INTO owned_runs SELECT c.run, r.project, 'Run', c.parent::text, c.held, true, c.machine FROM children c JOIN runs r ON r.id = c.run;
INSERT INTO owned_runs SELECT a.run, a.project, 'Architecture', a.uid::text, false, true FROM architectures a JOIN runs r ON r.id = a.run;
INSERT INTO owned_runs SELECT run, project, 'Job', job, held, false, NULL, check_at FROM scheduled_runs ON CONFLICT DO NOTHING;
DROP TABLE children, scheduled_runs;
ALTER TABLE architectures DROP run;

DROP FUNCTION IF EXISTS scheduled_turns;
ALTER TYPE architecture_step DROP ATTRIBUTE last_run, DROP ATTRIBUTE next_run;
DROP TYPE apply_item, planned_item, new_run, new_child, child_move, rollout_step, occurrence, firing CASCADE;

-- A run with a `parent` has that one's times and trace. Any other is due at once, unless it has a `due`.
CREATE TYPE new_run AS (
    name text, labels jsonb, spec text, scope text, lane uuid, lost_after_ms bigint, parent bigint, machine uuid,
    due timestamptz, scheduled_at timestamptz, deadline timestamptz, check_at timestamptz
);
-- `move_runs` lists the actions.
CREATE TYPE run_move AS (owner_kind text, owner text, awaited boolean, action text, run bigint, phase text, reason text, new_run new_run);
CREATE TYPE rollout_step AS (listed text, moves run_move[], progress text, phase text, reason text);
CREATE TYPE firing AS (job text, version bigint, after timestamptz, due timestamptz, status text, moves run_move[]);
ALTER TYPE architecture_step ADD ATTRIBUTE moves run_move[];

-- `call` numbers the request that an item came in, from 1: a request is stored whole or not at all.
-- `mode` is 'apply', which is remembered for later merges; 'edit'; or 'create', which leaves an existing resource as it is.
-- `revision` is 0 or must be current. `confined_to` is the cluster of the caller's token, if it has one.
-- A null `scope` or `new_status` keeps the stored one. With `status_seen`, that must still be the status.
-- `hook` names a function that is called with the change, in the same commit.
CREATE TYPE apply_item AS (
    call integer, mode text, must_exist boolean, kind text, cluster text, namespace text, name text, uid uuid, labels jsonb,
    spec text, revision bigint, scope text, confined_to text, first_status text, status_seen text, new_status text,
    applied_labels jsonb, applied_spec text, unplaced boolean, hook text, hook_argument text, hook_needs_new_spec boolean
);
CREATE TYPE run_item AS (
    call integer, mode text, must_exist boolean, name text, uid uuid, labels jsonb, spec text, revision bigint, scope text,
    confined_to text, lane uuid, lost_after_ms bigint
);
-- What an item of either type would do. `is_reapplied`: it changes nothing, but may name other fields than the last apply did.
CREATE TYPE planned_item AS (
    call integer, outcome text, revision bigint, change change, lane uuid, lost_after_ms bigint,
    applied_labels jsonb, applied_spec text, unplaced boolean, is_reapplied boolean, hook text, hook_argument text
);

-- It counts only if the resource still has this revision.
CREATE TYPE status_update AS (cluster text, namespace text, name text, revision bigint, status text);

ALTER TYPE session_change ADD ATTRIBUTE capabilities text[];
