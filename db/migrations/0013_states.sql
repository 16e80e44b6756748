-- Blobs, and the versions of architectures' states.

-- Its key is a row of `secrets` named `blob/key`, one for each project.
CREATE TABLE blobs (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project    text COLLATE "C" NOT NULL,
    -- Its SHA-256, in hex.
    digest     text COLLATE "C" NOT NULL,
    bytes      bigint NOT NULL,
    -- All its parts are here, and match the digest.
    is_whole   boolean NOT NULL DEFAULT false,
    -- One that nothing names is deleted some hours after this.
    touched_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project, digest)
);
CREATE TABLE blob_parts (
    blob  bigint NOT NULL REFERENCES blobs ON DELETE CASCADE,
    index integer NOT NULL,
    -- Deflated, and then encrypted.
    data  bytea NOT NULL,
    PRIMARY KEY (blob, index)
);
ALTER TABLE blob_parts ALTER data SET STORAGE EXTERNAL;

-- Like receipts, they belong to a name and outlive their architecture.
CREATE TABLE states (
    project     text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    cluster     text COLLATE "C" NOT NULL,
    namespace   text COLLATE "C" NOT NULL,
    number      bigint NOT NULL,
    uid         uuid NOT NULL,
    -- Null for an orphan whose state control did not have.
    blob        bigint REFERENCES blobs,
    lineage     text NOT NULL,
    serial      bigint NOT NULL,
    -- apply, push, fork, orphan or upgrade.
    origin      text NOT NULL,
    author      text NOT NULL,
    is_complete boolean NOT NULL,
    at          timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project, name, cluster, namespace, number)
);
CREATE INDEX states_by_blob ON states (blob);

ALTER TABLE architectures
    -- The database has come from a backup, and no step has seen that yet.
    ADD restored boolean NOT NULL DEFAULT false,
    -- Someone who may approve has deleted it, when its spec had this generation.
    ADD deleter text,
    ADD deleted_generation bigint;
-- Its next step moves its state from `secrets` to `states`.
UPDATE architectures SET due = now();

CREATE TYPE new_state AS (number bigint, digest text, lineage text, serial bigint, origin text, author text, is_complete boolean);
ALTER TYPE architecture_step ADD ATTRIBUTE states new_state[];
DROP FUNCTION step_architectures;
