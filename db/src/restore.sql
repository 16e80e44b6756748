-- Sets a restored database right: the world went on after the dump was made.

-- A queued run may have started since, and a running one ended, so neither is safe to make again.
TRUNCATE queue, leases, rollouts, workflows, replicas, feed;
-- An architecture must still see that its run has ended.
DELETE FROM owned_runs WHERE owner_kind <> 'Architecture';
-- The same goes for the times that have come due since.
UPDATE schedules SET after = now(), due = now();
UPDATE runs r SET phase = 'Lost', reason = 'Restored', finished_at = now(),
    revision = (SELECT revision + 1 FROM projects p WHERE p.name = r.project)
WHERE phase IN ('Queued', 'Running');

-- An architecture may have applied since, and a decision may have been taken back.
UPDATE architectures SET restored = true, due = now(), approved = CASE WHEN NOT approved THEN false END, deleter = NULL;

-- Any of these may have been revoked since.
DELETE FROM tokens WHERE parent IS NOT NULL OR sign_in IS NOT NULL;
DELETE FROM device_codes;
UPDATE projects p SET bindings_held = EXISTS (SELECT FROM resources WHERE (project, kind) = (p.name, 'RoleBinding'));
UPDATE tokens SET held = true WHERE revoked_at IS NULL;
UPDATE join_tokens SET held = true;
UPDATE machines SET held = true, session = NULL, worker_replica = NULL, node_replica = NULL,
    worker = CASE WHEN worker ? 'since' THEN worker || offline('the database was restored') ELSE worker END,
    node = CASE WHEN node ? 'since' THEN offline('the database was restored') ELSE node END
WHERE revoked_at IS NULL;
SELECT publish_machine(p.revision + 1, m) FROM machines m JOIN projects p ON p.name = m.project WHERE m.revoked_at IS NULL;

-- Each feed starts anew with a row whose tag no cursor has.
SELECT write_feed(name, '{}') FROM projects;
UPDATE alert_cursors c SET revision = p.revision, tag = p.tag FROM projects p WHERE p.name = c.project;
INSERT INTO audit (project, actor, action) SELECT name, 'migrate', 'restore' FROM projects WHERE NOT deleted;
DROP SCHEMA outrigger_restoring;
