-- For a resource that was applied with a new spec, or deleted.
CREATE OR REPLACE FUNCTION stir_architectures(p_project text, r resource) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF r.kind = 'Architecture' THEN
        INSERT INTO architectures (uid, project, cluster, namespace, name) VALUES (r.uid, p_project, r.cluster, r.namespace, r.name)
        ON CONFLICT (uid) DO UPDATE SET asked = true, due = now(), version = DEFAULT;
    ELSE
        UPDATE architectures SET asked = true, due = now(), version = DEFAULT
        WHERE project = p_project AND CASE r.kind WHEN 'Dependency' THEN asked
            ELSE r.kind || '/' || r.name = ANY(uses) AND (r.cluster = '' OR (r.cluster, r.namespace) = (cluster, namespace)) END;
    END IF;
END $$;
