-- `p_action` is reconcile, delete, approve or reject. A delete with `p_generation` approves destroying that generation.
-- Says whether it could be done.
CREATE OR REPLACE FUNCTION ask_architecture(
    p_project text, p_uid uuid, p_action text, p_plan text, p_generation bigint, p_actor text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    a architectures;
BEGIN
    PERFORM next_revision(p_project);
    UPDATE architectures SET asked = true, due = now(), version = DEFAULT, deleting = deleting OR p_action = 'delete',
        approved = CASE WHEN p_plan IS NULL THEN approved ELSE p_action = 'approve' END,
        decider = CASE WHEN p_plan IS NULL THEN decider ELSE p_actor END,
        deleter = CASE WHEN p_generation IS NOT NULL THEN p_actor WHEN p_action <> 'reject' THEN deleter END,
        deleted_generation = coalesce(p_generation, deleted_generation)
    WHERE uid = p_uid AND (p_plan IS NULL OR p_plan = pending) RETURNING * INTO a;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO audit (project, actor, action, targets, detail)
    VALUES (p_project, p_actor, p_action, ARRAY[concat_ws('/', 'architecture', a.cluster, a.namespace, a.name)], coalesce('plan ' || p_plan, ''));
    RETURN true;
END $$;
