-- The lease that a fence holds, if it does.
CREATE OR REPLACE FUNCTION lease_of(p_project text, f fence) RETURNS SETOF leases LANGUAGE sql STABLE AS $$
    SELECT * FROM (SELECT * FROM leases WHERE run = f.run OFFSET 0) l
    WHERE (l.token, l.attempt, l.session, l.project) = (f.token, f.attempt, f.session, p_project) AND l.outcome IS NULL
$$;
