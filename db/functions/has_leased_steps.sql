-- A step that was cancelled without its machine may still be at work, and its workflow keeps its key and its turn until then.
CREATE OR REPLACE FUNCTION has_leased_steps(p_run bigint) RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM runs s WHERE s.parent = p_run AND s.phase <> 'Succeeded' AND (
            EXISTS (SELECT FROM leases WHERE run = s.id OFFSET 0)
            OR EXISTS (SELECT FROM runs c WHERE c.parent = s.id AND EXISTS (SELECT FROM leases WHERE run = c.id OFFSET 0) OFFSET 0)));
END $$;
