-- Nothing, if the machine is revoked.
CREATE OR REPLACE FUNCTION worker_credential(p_machine uuid) RETURNS TABLE (project text, name text, pepper text, digest bytea)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
    SELECT project, name, pepper, digest FROM machines WHERE uid = p_machine AND revoked_at IS NULL AND NOT held
$$;
