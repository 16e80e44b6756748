-- A write that its operator gave up on must not land after that one has compared the kind anew, and undo what came since.
-- So `p_fence` must be the kind's, unless it is 0.
CREATE OR REPLACE FUNCTION write_mirrored(p_project text, p_kind text, p_cluster text, p_objects mirrored[], p_fence bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := use_clusters(p_project, v_revision, ARRAY[p_cluster]);
    v_old record;
    o mirrored;
    r resources;
BEGIN
    IF p_fence <> 0 THEN
        PERFORM FROM operators WHERE (project, cluster) = (p_project, p_cluster) AND fences -> p_kind = to_jsonb(p_fence) FOR SHARE;
        IF NOT FOUND THEN
            RAISE object_in_use;
        END IF;
    END IF;
    FOREACH o IN ARRAY p_objects LOOP
        SELECT uid, digest, labels INTO v_old FROM resources
        WHERE (project, kind, cluster, namespace, name) = (p_project, p_kind, p_cluster, o.namespace, o.name);
        CONTINUE WHEN v_old.digest IS NOT DISTINCT FROM o.digest;
        -- One of the same name and another uid is another object.
        IF v_old.uid IS NOT NULL AND (o.digest IS NULL OR v_old.uid <> o.uid) THEN
            DELETE FROM resources WHERE (project, kind, cluster, namespace, name) = (p_project, p_kind, p_cluster, o.namespace, o.name)
            RETURNING * INTO r;
            r.revision := v_revision;
            v_changes := v_changes || ROW('DELETED', resource_of(r), NULL, NULL)::change;
        END IF;
        CONTINUE WHEN o.digest IS NULL;
        INSERT INTO resources
        VALUES (p_project, p_kind, p_cluster, o.namespace, o.name, o.uid, o.labels, o.generation, v_revision,
                coalesce(o.created_at, now()), o.spec, o.status, p_cluster, p_cluster, o.digest)
        ON CONFLICT (project, kind, cluster, namespace, name) DO UPDATE
        SET labels = o.labels, generation = o.generation, revision = v_revision, spec = o.spec, status = o.status, digest = o.digest
        RETURNING * INTO r;
        v_changes := v_changes || CASE WHEN v_old.uid = o.uid THEN ROW('MODIFIED', resource_of(r), nullif(v_old.labels, o.labels), NULL)::change
                                       ELSE ROW('ADDED', resource_of(r), NULL, NULL)::change END;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
