-- Architectures: where each is in its tick, and the receipts that ticks leave.
--
-- Control's copy of a state, and each architecture's own key, are rows of `secrets` named `architecture/UID/…`.

CREATE TABLE architectures (
    uid       uuid PRIMARY KEY,
    project   text COLLATE "C" NOT NULL,
    cluster   text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    -- A step counts only if it was decided at this version.
    version   bigint NOT NULL DEFAULT random_tag(),
    -- When to look at it next.
    due       timestamptz NOT NULL DEFAULT now(),
    -- It is to tick as soon as it can.
    asked     boolean NOT NULL DEFAULT true,
    deleting  boolean NOT NULL DEFAULT false,
    -- The plan or apply in flight, and what its machine is to be told.
    run       bigint,
    "order"   text,
    -- The plan that can be approved or rejected, and who has done which.
    pending   text,
    approved  boolean,
    decider   text,
    -- The Modules, Gates and policies that it names, as `Kind/name`.
    uses      text[] NOT NULL DEFAULT '{}',
    -- All else that control keeps from one step to the next, as JSON.
    memory    text NOT NULL DEFAULT '{}',
    UNIQUE (name, namespace, cluster, project)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX architectures_by_due ON architectures (due);
CREATE INDEX architectures_by_run ON architectures (run) WHERE run IS NOT NULL;

-- No service may update or delete a row of these two. A chain belongs to a name, and outlives its architecture.
CREATE TABLE receipts (
    project   text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    cluster   text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    sequence  bigint NOT NULL,
    -- The bytes that were signed.
    body      text NOT NULL,
    signature bytea NOT NULL,
    PRIMARY KEY (project, name, cluster, namespace, sequence)
);
CREATE TABLE receipt_keys (key bytea PRIMARY KEY);

-- For a resource that was applied with a new spec, or deleted.
CREATE FUNCTION stir_architectures(p_project text, r resource) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF r.kind = 'Architecture' THEN
        INSERT INTO architectures (uid, project, cluster, namespace, name) VALUES (r.uid, p_project, r.cluster, r.namespace, r.name)
        ON CONFLICT (uid) DO UPDATE SET asked = true, due = now(), version = DEFAULT;
    ELSE
        UPDATE architectures SET asked = true, due = now(), version = DEFAULT
        WHERE project = p_project AND CASE r.kind WHEN 'Dependency' THEN asked
            ELSE r.kind || '/' || r.name = ANY(uses) AND (r.cluster = '' OR (r.cluster, r.namespace) = (cluster, namespace)) END;
    END IF;
END $$;

-- `p_action` is reconcile, delete, approve or reject. Says whether it could be done.
CREATE FUNCTION ask_architecture(p_project text, p_uid uuid, p_action text, p_plan text, p_actor text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    a architectures;
BEGIN
    PERFORM next_revision(p_project);
    UPDATE architectures SET asked = true, due = now(), version = DEFAULT, deleting = deleting OR p_action = 'delete',
        approved = CASE WHEN p_plan IS NULL THEN approved ELSE p_action = 'approve' END,
        decider = CASE WHEN p_plan IS NULL THEN decider ELSE p_actor END
    WHERE uid = p_uid AND (p_plan IS NULL OR p_plan = pending) RETURNING * INTO a;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO audit (project, actor, action, targets, detail)
    VALUES (p_project, p_actor, p_action, ARRAY[concat_ws('/', 'architecture', a.cluster, a.namespace, a.name)], coalesce('plan ' || p_plan, ''));
    RETURN true;
END $$;

CREATE TYPE kept_secret AS (name text, key text, ciphertext bytea);
CREATE TYPE dependant AS (cluster text, namespace text, name text, is_influenced boolean);
CREATE TYPE new_receipt AS (sequence bigint, body text, signature bytea, key bytea);

-- `last_run` says what becomes of the run in flight: keep, stop, leave (it has ended) or delete (it found nothing).
CREATE TYPE architecture_step AS (
    uid uuid, version bigint, due timestamptz, asked boolean, pending text, uses text[], memory text, status text,
    last_run text, next_run new_run, "order" text, secrets kept_secret[], receipt new_receipt, notices notice[],
    dependants dependant[], is_gone boolean
);

CREATE FUNCTION step_architectures(p_project text, p_steps architecture_step[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_changes change[] := '{}';
    v_rest runs;
    s architecture_step;
    d dependant;
    a architectures;
    u runs;
    r resources;
BEGIN
    v_rest.due := now();
    FOREACH s IN ARRAY p_steps LOOP
        SELECT * INTO a FROM architectures WHERE uid = s.uid AND version = s.version;
        CONTINUE WHEN NOT FOUND;
        IF s.last_run = 'stop' THEN
            v_changes := v_changes || stop_run(v_revision, a.run, 'its architecture no longer needs it');
        ELSIF s.last_run = 'delete' THEN
            FOR u IN DELETE FROM runs WHERE id = a.run RETURNING * LOOP
                u.revision := v_revision;
                v_changes := v_changes || ROW('DELETED', resource_of(u), NULL, NULL)::change;
            END LOOP;
            PERFORM forget_runs(ARRAY[a.run]);
        END IF;
        IF s.last_run IN ('leave', 'delete') THEN
            SELECT NULL, NULL INTO a.run, a."order";
        END IF;
        IF s."order" IS NOT NULL THEN
            u := make_run(p_project, v_revision, s.next_run, v_rest);
            PERFORM enqueue(u.id);
            v_changes := v_changes || ROW('ADDED', resource_of(u), NULL, NULL)::change;
            SELECT u.id, s."order" INTO a.run, a."order";
        END IF;
        UPDATE architectures SET version = DEFAULT, due = s.due, asked = s.asked, uses = s.uses, memory = s.memory, run = a.run,
            "order" = a."order", pending = s.pending, approved = CASE WHEN pending = s.pending THEN approved END
        WHERE uid = s.uid;

        INSERT INTO secrets SELECT p_project, k.name, k.key, k.ciphertext FROM unnest(s.secrets) k
        ON CONFLICT (project, name) DO UPDATE SET key = excluded.key, ciphertext = excluded.ciphertext;
        INSERT INTO outbox (project, rule, lane, target, alert)
        SELECT p_project, rule, lane, target, alert FROM unnest(s.notices) WITH ORDINALITY ORDER BY ordinality;
        IF (s.receipt).sequence IS NOT NULL THEN
            INSERT INTO receipts VALUES (p_project, a.name, a.cluster, a.namespace, (s.receipt).sequence, (s.receipt).body, (s.receipt).signature);
            INSERT INTO receipt_keys VALUES ((s.receipt).key) ON CONFLICT DO NOTHING;
        END IF;
        -- One that BlocksOn holds has been asked already. A step that was decided on the old phase no longer counts.
        FOREACH d IN ARRAY s.dependants LOOP
            UPDATE architectures SET asked = asked OR d.is_influenced, due = now(), version = DEFAULT
            WHERE (name, namespace, cluster, project) = (d.name, d.namespace, d.cluster, p_project);
        END LOOP;

        IF s.is_gone THEN
            DELETE FROM architectures WHERE uid = s.uid;
            DELETE FROM secrets WHERE project = p_project AND name IN ('architecture/' || s.uid || '/key', 'architecture/' || s.uid || '/state');
            DELETE FROM resources WHERE (project, kind, cluster, namespace, name) = (p_project, 'Architecture', a.cluster, a.namespace, a.name)
            RETURNING * INTO r;
            SELECT v_revision, s.status INTO r.revision, r.status;
            v_changes := v_changes || ROW('DELETED', resource_of(r), NULL, NULL)::change;
        ELSE
            UPDATE resources SET status = s.status, revision = v_revision
            WHERE (project, kind, cluster, namespace, name) = (p_project, 'Architecture', a.cluster, a.namespace, a.name) AND status <> s.status
            RETURNING * INTO r;
            IF FOUND THEN
                v_changes := v_changes || ROW('MODIFIED', resource_of(r), NULL, NULL)::change;
            END IF;
        END IF;
    END LOOP;
    PERFORM append_feed(p_project, v_changes);
END $$;
