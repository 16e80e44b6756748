-- Says whether the name was free. The feed shows one Machine that goes and one that comes, with the same uid.
CREATE OR REPLACE FUNCTION rename_machine(p_project text, p_machine uuid, p_name text, p_actor text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_old resources;
    v_new resources;
BEGIN
    IF EXISTS (SELECT FROM resources WHERE (project, kind, cluster, namespace, name) = (p_project, 'Machine', '', '', p_name)) THEN
        RETURN false;
    END IF;
    SELECT * INTO STRICT v_old FROM resources WHERE (project, kind, uid) = (p_project, 'Machine', p_machine);
    v_old.revision := v_revision;
    UPDATE resources SET name = p_name, revision = v_revision
    WHERE (project, kind, cluster, namespace, name) = (p_project, 'Machine', '', '', v_old.name) RETURNING * INTO v_new;
    UPDATE machines SET name = p_name WHERE uid = p_machine;
    UPDATE troubles SET subject = 'machine/' || p_name WHERE (project, subject) = (p_project, 'machine/' || v_old.name);
    PERFORM append_feed(p_project, ARRAY[ROW('DELETED', resource_of(v_old), NULL, NULL), ROW('ADDED', resource_of(v_new), NULL, NULL)]::change[]);
    INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'rename', ARRAY['machine/' || v_old.name, 'machine/' || p_name]);
    RETURN true;
END $$;
