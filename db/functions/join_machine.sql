-- Gives 'joined' with the machine, or 'refused' if the token is spent, or 'taken' if the name is. With a token that replaces a
-- machine, the new one gets that one's name, labels and spec, and that one is revoked: `p_reason` is for the runs that it holds.
-- If that one was deleted, only its name is left to get. A name that `p_is_reserved` goes to no other token, which gets 'reserved'.
CREATE OR REPLACE FUNCTION join_machine(
    p_token text, p_name text, p_labels jsonb, p_version text, p_public_key bytea, p_sealing_key bytea, p_is_reserved boolean, p_reason text,
    OUT outcome text, OUT machine uuid, OUT replaced uuid
) LANGUAGE plpgsql AS $$
DECLARE
    v_project text := (SELECT project FROM join_tokens WHERE id = p_token);
    v_revision bigint := next_revision(v_project);
    v_name text := coalesce((SELECT name FROM machines WHERE uid = (SELECT replaces FROM join_tokens WHERE id = p_token)), p_name);
    v_changes change[] := '{}';
    v_change change;
    v_old resources;
    t join_tokens;
    m machines;
BEGIN
    SELECT * INTO m FROM machines WHERE uid = (
        SELECT uid FROM resources WHERE (project, kind, cluster, namespace, name) = (v_project, 'Machine', '', '', v_name));
    SELECT * INTO t FROM join_tokens WHERE id = p_token AND uses_left > 0 AND NOT held AND expires_at > now() FOR UPDATE;
    IF m.public_key = p_public_key AND m.revoked_at IS NULL THEN
        SELECT 'joined', m.uid INTO outcome, machine;
    ELSIF t.id IS NULL OR m.uid <> t.replaces THEN
        outcome := 'refused';
    ELSIF t.replaces IS NULL AND m.uid IS NOT NULL THEN
        outcome := 'taken';
    ELSIF t.replaces IS NULL AND p_is_reserved THEN
        outcome := 'reserved';
    ELSE
        UPDATE join_tokens SET uses_left = uses_left - 1 WHERE id = p_token;
        replaced := m.uid;
        IF replaced IS NOT NULL THEN
            PERFORM expel_machine(v_revision, replaced, p_reason);
            DELETE FROM resources WHERE (project, kind, cluster, namespace, name) = (v_project, 'Machine', '', '', v_name) RETURNING * INTO v_old;
            v_old.revision := v_revision;
            v_changes := ARRAY[ROW('DELETED', resource_of(v_old), NULL, NULL)::change];
        END IF;
        INSERT INTO machines (uid, project, name, cluster, version, public_key, sealing_key)
        VALUES (gen_random_uuid(), v_project, v_name, t.cluster, p_version, p_public_key, p_sealing_key) RETURNING * INTO m;
        -- No manifest has set a new machine's labels.
        INSERT INTO resources AS r
        VALUES (v_project, 'Machine', '', '', v_name, m.uid, coalesce(v_old.labels, '{}') || p_labels, 1, v_revision, now(),
                coalesce(v_old.spec, '{}'), machine_status(m), t.cluster, t.cluster, NULL,
                coalesce(v_old.applied_labels, v_old.labels, '{}'), coalesce(v_old.applied_spec, v_old.spec, '{}'))
        RETURNING 'ADDED', resource_of(r) INTO v_change;
        PERFORM append_feed(v_project, use_clusters(v_project, v_revision, ARRAY[t.cluster]) || v_changes || v_change);
        INSERT INTO audit (project, actor, action, targets)
        VALUES (v_project, 'join-token/' || p_token, CASE WHEN t.replaces IS NULL THEN 'join' ELSE 'replace' END, ARRAY['machine/' || v_name]);
        SELECT 'joined', m.uid INTO outcome, machine;
    END IF;
END $$;
