-- These are now all the conditions of this source that hold.
CREATE OR REPLACE FUNCTION set_conditions(p_project text, p_source uuid, p_subjects text[], p_details text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE conditions SET holds = false, since = now() WHERE (project, source) = (p_project, p_source) AND holds AND subject <> ALL(p_subjects);
    INSERT INTO conditions AS c SELECT p_project, subject, p_source, true, now(), detail FROM unnest(p_subjects, p_details) n (subject, detail)
    ON CONFLICT (project, subject) DO UPDATE SET source = p_source, holds = true, since = now(), detail = excluded.detail WHERE NOT c.holds;
END $$;
