-- Makes the run of an ssh session, which is running from the start.
CREATE OR REPLACE FUNCTION begin_session(p_project text, p_machine uuid, p_name text, p_labels jsonb, p_spec text, p_note note,
                                         p_actor text, p_token text, p_login text, p_is_recorded boolean) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    r runs;
BEGIN
    INSERT INTO runs (uid, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope, phase, attempt, started_at,
                      machine, cluster, started_by, placed_on)
    SELECT gen_random_uuid(), v_revision, now(), now(), 0, p_project, p_name, p_labels, p_spec, m.cluster, 'Running', 1, now(),
           m.name, m.cluster, p_note.started_by, m.name
    FROM machines m WHERE m.uid = p_machine RETURNING * INTO STRICT r;
    INSERT INTO ssh_sessions (run, machine, token, login, is_recorded) VALUES (r.id, p_machine, p_token, p_login, p_is_recorded);
    INSERT INTO audit (project, actor, action, targets, detail)
    VALUES (p_project, p_actor, 'ssh', ARRAY['run/' || p_name, 'machine/' || r.machine], p_note.detail);
    PERFORM append_feed(p_project, ARRAY[ROW('ADDED', resource_of(r), NULL, NULL)::change]);
END $$;
