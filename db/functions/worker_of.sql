-- The machine behind a worker session. `revision` is that of its Machine, so it moves when the labels do.
CREATE OR REPLACE FUNCTION worker_of(p_session bigint)
RETURNS TABLE (uid uuid, project text, name text, cluster text, worker jsonb, sealing_key bytea, labels jsonb, spec text, revision bigint)
LANGUAGE sql STABLE AS $$
    SELECT m.uid, m.project, m.name, m.cluster, m.worker, m.sealing_key, r.labels, r.spec, r.revision
    FROM machines m, LATERAL (
        SELECT * FROM resources WHERE (project, kind, cluster, namespace, name) = (m.project, 'Machine', '', '', m.name) OFFSET 0) r
    WHERE m.session = p_session OFFSET 0
$$;
