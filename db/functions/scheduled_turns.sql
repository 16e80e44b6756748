-- Some runs that need attention: each job's or workflow's next held run if no earlier one is left, and those whose time to
-- start is up. It steps from job to job, so its cost does not grow with the runs that wait.
CREATE OR REPLACE FUNCTION scheduled_turns(p_kind text, p_limit bigint)
RETURNS TABLE (project text, job text, run bigint, is_next boolean, has_deadline boolean)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY WITH RECURSIVE heads AS (
        (SELECT owner_kind, owner, project, run FROM owned_runs WHERE held AND owner_kind = p_kind ORDER BY 1, 2, 3, 4 LIMIT 1)
        UNION ALL
        SELECT n.* FROM heads h, LATERAL (
            -- With the whole key in one comparison, the index leaps over the job's other runs.
            SELECT owner_kind, owner, project, run FROM owned_runs
            WHERE held AND (owner_kind, owner, project) > (h.owner_kind, h.owner, h.project) ORDER BY 1, 2, 3, 4 LIMIT 1) n
        WHERE n.owner_kind = p_kind
    )
    (SELECT project, owner, run, true, false FROM heads s WHERE NOT EXISTS (
         SELECT FROM owned_runs e WHERE (e.owner_kind, e.owner, e.project) = (p_kind, s.owner, s.project) AND NOT e.held AND e.run < s.run
         AND may_be_at_work(e.run) OFFSET 0) LIMIT p_limit)
    UNION ALL (SELECT project, owner, run, false, EXISTS (SELECT FROM runs WHERE id = o.run AND deadline IS NOT NULL OFFSET 0)
               FROM owned_runs o WHERE check_at < now() ORDER BY check_at LIMIT p_limit);
END $$;
