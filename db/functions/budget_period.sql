-- How many periods of a token's budget have passed, with the part of the current one. It is null if the token has no budget.
CREATE OR REPLACE FUNCTION budget_period(t tokens) RETURNS numeric LANGUAGE sql STABLE AS $$
    SELECT greatest(extract(epoch FROM now() - t.created_at), 0)::numeric * 1000 / nullif(t.budget_ms, 0)
$$;
