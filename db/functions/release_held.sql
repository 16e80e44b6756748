-- Lets a project's tokens, join tokens and machines work again after a restore: those whose ids are given, or
-- all, and its bindings too.
CREATE OR REPLACE FUNCTION release_held(
    p_project text, p_only text[], p_actor text, p_detail_format text, OUT tokens_released bigint, OUT machines_released bigint
) LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    m machines;
BEGIN
    UPDATE projects SET bindings_held = false WHERE name = p_project AND p_only IS NULL;
    UPDATE join_tokens SET held = false WHERE project = p_project AND held AND (p_only IS NULL OR id = ANY(p_only));
    UPDATE tokens SET held = false WHERE project = p_project AND held AND (p_only IS NULL OR id = ANY(p_only));
    GET DIAGNOSTICS tokens_released = ROW_COUNT;
    machines_released := 0;
    FOR m IN UPDATE machines SET held = false WHERE project = p_project AND held AND (p_only IS NULL OR uid::text = ANY(p_only))
             RETURNING * LOOP
        v_changes := v_changes || publish_machine(v_revision, m);
        machines_released := machines_released + 1;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
    INSERT INTO audit (project, actor, action, detail)
    VALUES (p_project, p_actor, 'confirm-restore', format(p_detail_format, tokens_released, machines_released));
END $$;
