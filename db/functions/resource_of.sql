CREATE OR REPLACE FUNCTION resource_of(r resources) RETURNS resource LANGUAGE sql STABLE
    RETURN ROW(r.kind, r.cluster, r.namespace, r.name, r.uid, r.labels, r.generation, r.revision, r.created_at,
               r.spec, r.status, r.location, r.scope)::resource;

CREATE OR REPLACE FUNCTION resource_of(r runs) RETURNS resource LANGUAGE sql STABLE
    RETURN ROW('Run', '', '', r.name, r.uid, r.labels, 1, r.revision, r.created_at, r.spec,
        concat('{"phase":"', r.phase, '"', ',"reason":' || to_json(r.reason), ',"exitCode":' || r.exit_code,
               ',"machine":"' || r.machine || '"', ',"finishedAt":"' || rfc3339(r.finished_at) || '"',
               ',"scheduledAt":"' || rfc3339(r.scheduled_at) || '"', CASE WHEN r.late THEN ',"late":true' END,
               ',"stdout":"' || r.stdout || '"', ',"rollout":' || r.progress, ',"steps":' || r.steps,
               origin_json(r.started_by, r.parameters, r.overrides),
               ',"attempts":[', concat_ws(',', r.earlier, attempt_json(r)), ']}'),
        coalesce(r.cluster, ''), r.scope)::resource;
