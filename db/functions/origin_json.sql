-- The fields of a run's status that say how it came to be, each after a comma.
CREATE OR REPLACE FUNCTION origin_json(p_started_by text, p_parameters text, p_overrides text) RETURNS text LANGUAGE sql STABLE
    RETURN concat(',"startedBy":' || to_json(p_started_by), ',"parameters":' || p_parameters, ',"overrides":' || p_overrides);
