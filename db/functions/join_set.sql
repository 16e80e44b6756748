-- Makes a stored item a member of its set, if the item has just made it or if it is a member of another set.
-- One that was there before in no set stays in none, so that pruning never deletes it.
CREATE OR REPLACE FUNCTION join_set(p_project text, p_item apply_item, p_actor text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    r resources;
BEGIN
    UPDATE resources SET set_name = p_item.set_name
    WHERE (project, kind, cluster, namespace, name) = (p_project, p_item.kind, p_item.cluster, p_item.namespace, p_item.name)
      AND (uid = p_item.uid OR set_name <> p_item.set_name)
    RETURNING * INTO r;
    -- A move may change nothing else, and then nothing else records it.
    IF FOUND AND r.uid <> p_item.uid THEN
        INSERT INTO audit (project, actor, action, targets, detail)
        VALUES (p_project, p_actor, 'apply', ARRAY[target_of(resource_of(r))], 'set = ' || p_item.set_name);
    END IF;
END $$;
