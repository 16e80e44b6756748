-- Shows that a replica lives, and gives those of its sessions that have ended.
CREATE OR REPLACE FUNCTION replica_heartbeat(p_replica uuid, p_lag_ms bigint, p_sessions bigint[]) RETURNS bigint[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
BEGIN
    INSERT INTO replicas VALUES (p_replica, now(), least(p_lag_ms, 3600000))
    ON CONFLICT (id) DO UPDATE SET seen_at = now(), lag_ms = excluded.lag_ms;
    RETURN ARRAY(SELECT unnest(p_sessions) EXCEPT SELECT session FROM machines WHERE session = ANY(p_sessions));
END $$;
