-- What callers have used through the gateway, by the hour. A request with no token or no model has '' there.

CREATE TABLE usage (
    project       text COLLATE "C" NOT NULL,
    hour          timestamptz NOT NULL,
    token         text COLLATE "C" NOT NULL,
    provider      text COLLATE "C" NOT NULL,
    model         text COLLATE "C" NOT NULL,
    requests      bigint NOT NULL,
    -- An origin may report any number.
    input_tokens  numeric NOT NULL,
    output_tokens numeric NOT NULL,
    latency_us    numeric NOT NULL,
    PRIMARY KEY (project, hour, token, provider, model)
) WITH (fillfactor = 70);
CREATE INDEX usage_by_hour ON usage (hour);

-- The last batch that each process of the edge has had counted.
CREATE TABLE usage_senders (
    id      uuid PRIMARY KEY,
    batch   bigint NOT NULL,
    seen_at timestamptz NOT NULL
);

CREATE TYPE used AS (project text, token text, provider text, model text, requests bigint, input_tokens bigint, output_tokens bigint, latency_us bigint);
