-- The agent programs that the server hands out, and the certificates that it orders.

CREATE TABLE releases (
    -- The program's SHA-256, in hex.
    digest    text COLLATE "C" PRIMARY KEY,
    version   text NOT NULL,
    -- As `uname -m` says it.
    arch      text NOT NULL,
    bytes     bigint NOT NULL,
    -- An outrigger.v1.Signed, which the release key made of those four.
    signed    bytea NOT NULL,
    -- One of the default project's.
    blob      bigint NOT NULL REFERENCES blobs,
    added_at  timestamptz NOT NULL DEFAULT now()
);

-- A name's chain and its key are a row of the default project's `secrets`, named `certificate/NAME`.
CREATE TABLE certificates (
    name       text COLLATE "C" PRIMARY KEY,
    -- The project of the provider whose host it is. Empty for the web and the gateway.
    project    text COLLATE "C" NOT NULL,
    -- When a listener last said that it has no certificate of the user's own for it. Only then is it ordered.
    wanted_at  timestamptz NOT NULL DEFAULT now(),
    -- The CA that was last asked.
    directory  text NOT NULL DEFAULT '',
    expires_at timestamptz,
    -- When to order: a renewal, the next try, or the end of the lease of a replica that is ordering now.
    due_at     timestamptz NOT NULL DEFAULT now(),
    -- The digest with which a listener answers the CA, while an order is under way.
    challenge  bytea,
    -- In a row, with the cause of the last.
    failures   integer NOT NULL DEFAULT 0,
    error      text NOT NULL DEFAULT ''
);
