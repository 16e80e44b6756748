-- Stores a secret's value, and says whether its Secret had to be made. The feed gets only the time.
CREATE OR REPLACE FUNCTION set_secret(p_project text, p_name text, p_key text, p_ciphertext bytea, p_actor text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_status text := format('{"updatedAt":"%s"}', rfc3339(clock_timestamp()));
    v_changes change[] := set_status(p_project, v_revision, 'Secret', p_name, v_status);
    v_new boolean := cardinality(v_changes) = 0;
BEGIN
    IF v_new THEN
        INSERT INTO resources AS r
        VALUES (p_project, 'Secret', '', '', p_name, gen_random_uuid(), '{}', 1, v_revision, now(), '{}', v_status, '', '')
        RETURNING ARRAY[ROW('ADDED', resource_of(r), NULL, NULL)::change] INTO v_changes;
    END IF;
    INSERT INTO secrets VALUES (p_project, p_name, p_key, p_ciphertext)
    ON CONFLICT (project, name) DO UPDATE SET key = p_key, ciphertext = p_ciphertext;
    PERFORM append_feed(p_project, v_changes);
    INSERT INTO audit (project, actor, action, targets) VALUES (p_project, p_actor, 'set', ARRAY['secret/' || p_name]);
    RETURN v_new;
END $$;
