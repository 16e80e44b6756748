-- Clears a deleted project's name for a new one. Its records are kept, under a name that no project can have.
-- It is a definer's function because no service may update a receipt.
CREATE OR REPLACE FUNCTION retire_project(p_project text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
DECLARE
    v_retired text;
BEGIN
    SELECT name || '@' || revision INTO v_retired FROM projects WHERE name = p_project AND deleted FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    UPDATE receipts SET project = v_retired WHERE project = p_project;
    UPDATE receipt_cuts SET project = v_retired WHERE project = p_project;
    UPDATE projects SET bindings_held = false WHERE name = p_project;
    UPDATE tokens SET project = v_retired WHERE project = p_project;
    UPDATE usage SET project = v_retired WHERE project = p_project;
    UPDATE machines SET project = v_retired WHERE project = p_project;
    DELETE FROM states WHERE project = p_project;
    -- Those of artifacts may be in a bucket, and are collected from there.
    DELETE FROM blobs WHERE project = p_project AND NOT is_artifact;
    DELETE FROM feed WHERE project = p_project;
    DELETE FROM outbox WHERE project = p_project;
    DELETE FROM paused_targets WHERE project = p_project;
    DELETE FROM conditions WHERE project = p_project;
    DELETE FROM standing_projects WHERE project = p_project;
    DELETE FROM standing_versions WHERE project = p_project;
    DELETE FROM troubles WHERE project = p_project;
END $$;
