-- Cancels up to `p_limit` of an owner's runs that wait, and of their rollouts' children. A workflow that has begun goes on.
-- The newest go first, so that no held one is released meanwhile.
CREATE OR REPLACE FUNCTION cancel_waiting_runs(p_project text, p_revision bigint, p_owner_kind text, p_owner text, p_reason text, p_limit integer)
RETURNS change[] LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_changes change[] := '{}';
    v_run bigint;
BEGIN
    FOR v_run IN SELECT own.run FROM owned_runs o, LATERAL (
                     SELECT o.run UNION ALL SELECT c.run FROM owned_runs c WHERE (c.owner_kind, c.owner, c.project) = ('Run', o.run::text, p_project)
                     AND c.step IS NULL) own
                 WHERE (o.owner_kind, o.owner, o.project) = (p_owner_kind, p_owner, p_project) AND (SELECT phase FROM runs WHERE id = own.run) = 'Queued'
                 ORDER BY o.run DESC LIMIT p_limit LOOP
        v_changes := v_changes || end_waiting(p_revision, v_run, 'Cancelled', p_reason);
    END LOOP;
    RETURN v_changes;
END $$;
