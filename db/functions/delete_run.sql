-- Deletes a run that has ended. The outcome is deleted, missing, open, or awaited if its parent has not counted it yet.
CREATE OR REPLACE FUNCTION delete_run(p_project text, p_name text, p_uid uuid, p_actor text, OUT outcome text, OUT deleted resource)
LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[];
    r runs;
BEGIN
    SELECT * INTO r FROM runs WHERE (name, project, uid) = (p_name, p_project, p_uid);
    outcome := CASE WHEN NOT FOUND THEN 'missing' WHEN r.phase IN ('Queued', 'Running') THEN 'open'
                    WHEN r.parent IS NOT NULL AND EXISTS (SELECT FROM owned_runs WHERE run = r.id) THEN 'awaited' ELSE 'deleted' END;
    IF outcome = 'deleted' THEN
        v_changes := remove_runs(v_revision, ARRAY[r.id]);
        deleted := (v_changes[1]).resource;
        PERFORM append_feed(p_project, v_changes);
        INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'delete', ARRAY[target_of(deleted)]);
    END IF;
END $$;
