-- Makes the run of an ssh session, which is running from the start. Says whether it did: a machine may have `p_most` running.
CREATE OR REPLACE FUNCTION begin_session(p_project text, p_machine uuid, p_name text, p_labels jsonb, p_spec text, p_note note,
                                         p_actor text, p_token text, p_login text, p_is_recorded boolean, p_most integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    r runs;
BEGIN
    IF (SELECT count(*) FROM ssh_sessions s WHERE s.machine = p_machine AND (SELECT phase FROM runs WHERE id = s.run) = 'Running') >= p_most THEN
        RETURN false;
    END IF;
    INSERT INTO runs (uid, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope, phase, attempt, started_at,
                      machine, cluster, started_by, placed_on)
    SELECT gen_random_uuid(), v_revision, now(), now(), 0, p_project, p_name, p_labels, p_spec, m.cluster, 'Running', 1, now(),
           m.name, m.cluster, p_note.started_by, m.name
    FROM machines m WHERE m.uid = p_machine RETURNING * INTO STRICT r;
    INSERT INTO ssh_sessions (run, machine, token, login, is_recorded) VALUES (r.id, p_machine, p_token, p_login, p_is_recorded);
    INSERT INTO audit (project, actor, action, targets, detail)
    VALUES (p_project, p_actor, 'ssh', ARRAY['run/' || p_name, 'machine/' || r.machine], p_note.detail);
    PERFORM append_feed(p_project, ARRAY[ROW('ADDED', resource_of(r), NULL, NULL)::change]);
    RETURN true;
END $$;
