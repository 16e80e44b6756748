-- ssh sessions. Each is a run, and has a row here until its machine has told its end.
CREATE TABLE ssh_sessions (
    run         bigint PRIMARY KEY,
    machine     uuid NOT NULL,
    -- It goes on only while this token may be this user.
    token       text NOT NULL,
    login       text NOT NULL,
    is_recorded boolean NOT NULL,
    -- Why the machine is to end it.
    stop        text,
    heard_at    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ssh_sessions_by_machine ON ssh_sessions (machine);

-- Recordings have a budget of their own, so that no job's output can push one out.
ALTER TABLE log_sizes ADD is_recording boolean NOT NULL DEFAULT false;
