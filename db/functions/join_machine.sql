-- Gives 'joined' with the machine, or 'refused' if the token is spent, or 'taken' if the name is.
CREATE OR REPLACE FUNCTION join_machine(
    p_token text, p_name text, p_labels jsonb, p_version text, p_public_key bytea, p_sealing_key bytea,
    OUT outcome text, OUT machine uuid
) LANGUAGE plpgsql AS $$
DECLARE
    v_project text := (SELECT project FROM join_tokens WHERE id = p_token);
    v_revision bigint := next_revision(v_project);
    v_change change;
    t join_tokens;
    m machines;
BEGIN
    SELECT * INTO m FROM machines WHERE uid = (
        SELECT uid FROM resources WHERE (project, kind, cluster, namespace, name) = (v_project, 'Machine', '', '', p_name));
    SELECT * INTO t FROM join_tokens WHERE id = p_token AND uses_left > 0 AND NOT held AND expires_at > now() FOR UPDATE;
    IF m.public_key = p_public_key AND m.revoked_at IS NULL THEN
        SELECT 'joined', m.uid INTO outcome, machine;
    ELSIF t.id IS NULL THEN
        outcome := 'refused';
    ELSIF m.uid IS NOT NULL THEN
        outcome := 'taken';
    ELSE
        UPDATE join_tokens SET uses_left = uses_left - 1 WHERE id = p_token;
        INSERT INTO machines (uid, project, name, cluster, version, public_key, sealing_key)
        VALUES (gen_random_uuid(), v_project, p_name, t.cluster, p_version, p_public_key, p_sealing_key) RETURNING * INTO m;
        -- No manifest has set its labels.
        INSERT INTO resources AS r
        VALUES (v_project, 'Machine', '', '', p_name, m.uid, p_labels, 1, v_revision, now(), '{}', machine_status(m), t.cluster, t.cluster,
                NULL, '{}', '{}')
        RETURNING 'ADDED', resource_of(r) INTO v_change;
        PERFORM append_feed(v_project, use_clusters(v_project, v_revision, ARRAY[t.cluster]) || v_change);
        INSERT INTO audit (project, actor, action, targets) VALUES (v_project, 'join-token/' || p_token, 'join', ARRAY['machine/' || p_name]);
        SELECT 'joined', m.uid INTO outcome, machine;
    END IF;
END $$;
