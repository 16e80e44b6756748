-- Adds chunks to a run's output, and to what that takes of a budget. Of a chunk that is sent again, only what is new is kept.
CREATE OR REPLACE FUNCTION append_output(p_project text, p_run bigint, p_is_recording boolean, p_attempts integer[], p_ends bigint[],
                                         p_streams integer[], p_chunks bytea[], p_times bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    WITH stored AS (
        INSERT INTO logs SELECT p_run, c.attempt, c.through, c.stream, substr(c.data, greatest(known - c.through + octet_length(c.data), 0)::integer + 1),
            c.written_ms
        FROM unnest(p_attempts, p_ends, p_streams, p_chunks, p_times) c (attempt, through, stream, data, written_ms),
             LATERAL (SELECT coalesce(max(g.through), 0) AS known FROM logs g WHERE (g.run, g.attempt) = (p_run, c.attempt)) k
        WHERE c.through > known
        RETURNING octet_length(data) + 64 AS bytes)
    INSERT INTO log_sizes AS s SELECT p_project, p_run, sum(bytes), p_is_recording FROM stored HAVING count(*) > 0
    ON CONFLICT (project, run) DO UPDATE SET bytes = s.bytes + excluded.bytes;
END $$;
