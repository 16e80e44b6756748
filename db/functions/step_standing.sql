-- Commits one round of a project's standing orders, unless another has come first. `p_kept` names every version that is
-- still needed. With no memory, the project needs no more rounds.
CREATE OR REPLACE FUNCTION step_standing(
    p_project text, p_version uuid, p_memory text, p_new standing_version[], p_kept text[], p_machines uuid[], p_postings text[],
    p_subjects text[], p_details text[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- Applies and revocations hold the counter while they write these tables.
    PERFORM next_revision(p_project);
    UPDATE standing_projects SET version = DEFAULT, memory = coalesce(p_memory, memory) WHERE (project, version) = (p_project, p_version);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM standing_projects WHERE project = p_project AND p_memory IS NULL;
    DELETE FROM standing_versions WHERE project = p_project AND version NOT IN (SELECT unnest(p_kept));
    INSERT INTO standing_versions SELECT p_project, * FROM unnest(p_new) ON CONFLICT DO NOTHING;
    INSERT INTO standing (machine, posting) SELECT * FROM unnest(p_machines, p_postings)
    ON CONFLICT (machine) DO UPDATE SET posting = excluded.posting;
    PERFORM set_conditions(p_project, '00000000-0000-0000-0000-000000000000', p_subjects, p_details);
    RETURN true;
END $$;
