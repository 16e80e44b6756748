-- Stores the first digest of a credential, or moves it to a newer pepper. `p_old` is what must be there now.
CREATE OR REPLACE FUNCTION store_worker_credential(p_machine uuid, p_old bytea, p_pepper text, p_digest bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = outrigger, pg_temp AS $$
DECLARE
    m machines;
BEGIN
    UPDATE machines SET pepper = p_pepper, digest = p_digest
    WHERE uid = p_machine AND revoked_at IS NULL AND digest IS NOT DISTINCT FROM p_old RETURNING * INTO m;
    IF FOUND AND p_old IS NULL THEN
        INSERT INTO audit (project, actor, action, targets) VALUES (m.project, 'machine/' || m.name, 'enrol', ARRAY['machine/' || m.name]);
    END IF;
END $$;
