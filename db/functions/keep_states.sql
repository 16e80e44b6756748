-- Adds versions of an architecture's state. A name keeps its newest 20, and as many forks and orphans beside those.
CREATE OR REPLACE FUNCTION keep_states(a architectures, p_states new_state[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_blobs bigint[];
BEGIN
    INSERT INTO states (project, name, cluster, namespace, number, uid, blob, lineage, serial, origin, author, is_complete)
    SELECT a.project, a.name, a.cluster, a.namespace, n.number, a.uid, b.id, n.lineage, n.serial, n.origin, n.author, n.is_complete
    FROM unnest(p_states) n LEFT JOIN blobs b ON (b.project, b.digest) = (a.project, n.digest) AND b.is_whole;
    WITH pruned AS (
        DELETE FROM states WHERE (project, name, cluster, namespace) = (a.project, a.name, a.cluster, a.namespace) AND number IN (
            SELECT number FROM (
                SELECT number, row_number() OVER (PARTITION BY origin IN ('fork', 'orphan') ORDER BY number DESC) AS age
                FROM states WHERE (project, name, cluster, namespace) = (a.project, a.name, a.cluster, a.namespace)) aged
            WHERE age > 20)
        RETURNING blob)
    SELECT array_agg(blob) INTO v_blobs FROM pruned;
    -- Their blobs are collected soon, so that they take nothing from the quota for new ones.
    UPDATE blobs SET touched_at = '-infinity' WHERE id = ANY(v_blobs) AND touched_at < now() - interval '1 minute';
    IF EXISTS (SELECT FROM unnest(p_states) WHERE origin = 'upgrade') THEN
        DELETE FROM secrets WHERE (project, name) = (a.project, 'architecture/' || a.uid || '/state');
    END IF;
END $$;
