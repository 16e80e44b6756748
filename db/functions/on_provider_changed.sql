-- A hook. Gives a provider these claims, which are a JSON array, and no others.
CREATE OR REPLACE FUNCTION on_provider_changed(p_project text, p_revision bigint, c change, p_claims text) RETURNS change[]
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM claims WHERE (project, provider) = (p_project, (c.resource).name);
    INSERT INTO claims SELECT jsonb_array_elements_text(p_claims::jsonb), p_project, (c.resource).name;
    RETURN '{}';
END $$;
