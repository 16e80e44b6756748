-- Budgets, more figures of usage, and the hosts and ports that providers have claimed.

ALTER TABLE tokens ADD budget bigint NOT NULL DEFAULT 0, ADD budget_ms bigint NOT NULL DEFAULT 0;

-- What a token has used of its budget. Its periods are numbered from when it was made.
CREATE TABLE spending (
    token  text COLLATE "C" PRIMARY KEY REFERENCES tokens ON DELETE CASCADE,
    period bigint NOT NULL,
    tokens numeric NOT NULL
) WITH (fillfactor = 70);

ALTER TABLE usage ADD errors bigint NOT NULL DEFAULT 0, ADD streams bigint NOT NULL DEFAULT 0, ADD first_token_us numeric NOT NULL DEFAULT 0;
ALTER TYPE used ADD ATTRIBUTE errors bigint, ADD ATTRIBUTE streams bigint, ADD ATTRIBUTE first_token_us bigint;

ALTER TYPE node_state ADD ATTRIBUTE models jsonb;

-- Each is one provider's, over all projects. The key is checked at the commit, so that one apply can move a claim.
CREATE TABLE claims (
    -- As in `host api.example.com` or `TCP port 5432`.
    claim    text COLLATE "C" PRIMARY KEY DEFERRABLE INITIALLY DEFERRED,
    project  text COLLATE "C" NOT NULL,
    provider text COLLATE "C" NOT NULL
);
CREATE INDEX claims_by_provider ON claims (project, provider);
