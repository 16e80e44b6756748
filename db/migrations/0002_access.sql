-- Tokens, join tokens and secrets. A credential is stored only as an HMAC under the pepper that `pepper` names.

CREATE TABLE tokens (
    id         text COLLATE "C" PRIMARY KEY,
    project    text NOT NULL,
    name       text NOT NULL,
    role       text NOT NULL,
    cluster    text NOT NULL,
    pepper     text NOT NULL,
    digest     bytea NOT NULL,
    -- The token that this lesser one was traded for.
    parent     text COLLATE "C",
    -- What a caller's token is held to.
    models     text[] NOT NULL DEFAULT '{}',
    rate       bigint NOT NULL DEFAULT 0,
    rate_ms    bigint NOT NULL DEFAULT 0,
    target     text NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);
CREATE INDEX tokens_revoked ON tokens (revoked_at) WHERE revoked_at IS NOT NULL;
CREATE INDEX tokens_lesser ON tokens (expires_at) WHERE parent IS NOT NULL;

CREATE TABLE join_tokens (
    id         text COLLATE "C" PRIMARY KEY,
    project    text NOT NULL,
    cluster    text NOT NULL,
    pepper     text NOT NULL,
    digest     bytea NOT NULL,
    uses_left  integer NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

-- The values of Secrets, apart from `resources` so that the feed and the watch never hold them.
CREATE TABLE secrets (
    project    text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    -- The id of the key that it is encrypted with.
    key        text NOT NULL,
    ciphertext bytea NOT NULL,
    PRIMARY KEY (project, name)
);
