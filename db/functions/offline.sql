CREATE OR REPLACE FUNCTION offline(p_reason text) RETURNS jsonb LANGUAGE sql STABLE
    RETURN jsonb_build_object('state', 'Offline', 'since', rfc3339(now()), 'reason', left(p_reason, 1024));
