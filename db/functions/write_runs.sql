-- Stores and queues what `plan_runs` has planned. A job or a workflow owns the runs that are started from it by hand too.
CREATE OR REPLACE FUNCTION write_runs(p_project text, p_revision bigint, p_plan planned_item[], p_notes note[], p_traceparents text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_relabelled resource[];
    r resource;
BEGIN
    WITH planned AS MATERIALIZED (
        SELECT call, outcome, lane, lost_after_ms, (change).resource n, p_notes[note] o FROM unnest(p_plan)
    ), made AS (
        INSERT INTO runs (uid, lane, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope, traceparent,
                          started_by, parameters, overrides, summary, placed_on, steps)
        SELECT (n).uid, lane, p_revision, now(), now(), lost_after_ms, p_project, (n).name, (n).labels, (n).spec, (n).scope,
               nullif(p_traceparents[call], ''), (o).started_by, (o).parameters, (o).overrides, (o).summary, (o).placed_on, (o).steps
        FROM planned WHERE outcome = 'created'
        RETURNING lane, due, id, scope, steps, CASE WHEN steps IS NULL THEN 'Job' ELSE 'Workflow' END AS kind,
                  labels ->> CASE WHEN steps IS NULL THEN 'outrigger.dev/job' ELSE 'outrigger.dev/workflow' END AS job
    ), parents AS (
        INSERT INTO rollouts (run) SELECT id FROM made WHERE lane IS NULL AND steps IS NULL
    ), of_steps AS (
        INSERT INTO workflows (run, project) SELECT id, p_project FROM made WHERE steps IS NOT NULL
    ), by_hand AS (
        INSERT INTO owned_runs (run, project, owner_kind, owner)
        SELECT id, p_project, m.kind, m.job
        FROM made m, LATERAL (
            SELECT scope FROM resources s WHERE (s.project, s.kind, s.cluster, s.namespace, s.name) = (p_project, m.kind, '', '', m.job) OFFSET 0) s
        WHERE m.job IS NOT NULL AND s.scope = m.scope
    ), queued AS (
        INSERT INTO queue SELECT lane, due, id FROM made WHERE lane IS NOT NULL
    )
    SELECT ARRAY(SELECT n FROM planned WHERE outcome = 'updated') INTO v_relabelled;

    FOREACH r IN ARRAY v_relabelled LOOP
        UPDATE runs SET labels = r.labels, revision = p_revision WHERE (name, project) = (r.name, p_project);
    END LOOP;
END $$;
