-- A run that was cancelled without its machine may still be at work, until its lease ends.
CREATE OR REPLACE FUNCTION may_be_at_work(p_run bigint) RETURNS boolean LANGUAGE sql STABLE
    RETURN (SELECT phase IN ('Queued', 'Running') FROM runs WHERE id = p_run) OR EXISTS (SELECT FROM leases WHERE run = p_run)
        OR EXISTS (SELECT FROM workflows WHERE run = p_run);
