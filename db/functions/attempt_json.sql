-- In these two, a null value drops its field: `||` gives null, and concat skips that.
CREATE OR REPLACE FUNCTION attempt_json(r runs) RETURNS text LANGUAGE sql STABLE
    RETURN CASE WHEN r.started_at IS NOT NULL THEN concat(
        '{"number":', r.attempt, ',"machine":"', r.machine, '","phase":"', r.phase, '"',
        ',"reason":' || to_json(r.reason), ',"exitCode":' || r.exit_code,
        ',"startedAt":"', rfc3339(r.started_at), '"', ',"finishedAt":"' || rfc3339(r.finished_at) || '"', '}') END;
