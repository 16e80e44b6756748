-- Makes a run that is in no queue. `p_rest` has its other columns; one with a phase has ended at once.
CREATE OR REPLACE FUNCTION make_run(p_project text, p_revision bigint, n new_run, p_rest runs) RETURNS runs LANGUAGE plpgsql AS $$
DECLARE
    r runs;
BEGIN
    INSERT INTO runs (uid, lane, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope,
                      traceparent, parent, scheduled_at, deadline, phase, reason, finished_at)
    VALUES (gen_random_uuid(), n.lane, p_revision, now(), p_rest.due, n.lost_after_ms, p_project, n.name, n.labels, n.spec, n.scope,
            p_rest.traceparent, p_rest.parent, p_rest.scheduled_at, p_rest.deadline, coalesce(p_rest.phase, 'Queued'),
            p_rest.reason, CASE WHEN p_rest.phase IS NOT NULL THEN now() END)
    RETURNING * INTO r;
    RETURN r;
END $$;
