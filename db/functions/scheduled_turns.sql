-- Some of the scheduled runs that need attention: each job's next held run if no earlier one is left, and those whose
-- time to start is up. It steps from job to job, so its cost does not grow with the runs that wait.
CREATE OR REPLACE FUNCTION scheduled_turns(p_limit bigint) RETURNS TABLE (project text, run bigint, is_release boolean)
LANGUAGE sql STABLE SET enable_seqscan = off AS $$
    WITH RECURSIVE heads AS (
        (SELECT project, job, run FROM scheduled_runs WHERE held ORDER BY project, job, run LIMIT 1)
        UNION ALL
        SELECT n.* FROM heads h, LATERAL (
            SELECT project, job, run FROM scheduled_runs WHERE held AND (project, job) > (h.project, h.job)
            ORDER BY project, job, run LIMIT 1) n
    )
    (SELECT project, run, true FROM heads s WHERE NOT EXISTS (
         SELECT FROM scheduled_runs e WHERE (e.project, e.job) = (s.project, s.job) AND NOT e.held AND e.run < s.run
         AND may_be_at_work(e.run) OFFSET 0) LIMIT p_limit)
    UNION ALL (SELECT project, run, false FROM scheduled_runs WHERE check_at < now() ORDER BY check_at LIMIT p_limit)
$$;
