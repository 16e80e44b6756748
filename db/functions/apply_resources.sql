-- Stores the items of several calls, each call whole or not at all. Runs come apart, since they have their own table.
--
-- No two items may have one key. The results are for `p_items`, and then for `p_runs`. An outcome is created, updated or
-- unchanged; or, if it fails its call, conflict, stale, missing, immutable or forbidden.
CREATE OR REPLACE FUNCTION apply_resources(
    p_project text, p_items apply_item[], p_runs run_item[], p_notes note[], p_actors text[], p_traceparents text[], p_dry_run boolean,
    OUT outcomes text[], OUT revisions bigint[], OUT at timestamptz
) LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_revision bigint := next_revision(p_project);
    v_resources planned_item[] := '{}';
    v_runs planned_item[] := '{}';
    v_failed integer[];
    v_changes change[];
BEGIN
    at := now();
    IF cardinality(p_items) > 0 THEN
        v_resources := plan_resources(p_project, v_revision, p_items);
    END IF;
    IF cardinality(p_runs) > 0 THEN
        v_runs := plan_runs(p_project, v_revision, p_runs, p_notes);
    END IF;
    SELECT array_agg(outcome), array_agg(revision), array_agg(call) FILTER (WHERE outcome NOT IN ('created', 'updated', 'unchanged')),
           array_agg(change) FILTER (WHERE outcome IN ('created', 'updated'))
    INTO outcomes, revisions, v_failed, v_changes FROM unnest(v_resources || v_runs);
    IF p_dry_run THEN
        RETURN;
    END IF;
    IF v_failed IS NOT NULL THEN
        v_resources := ARRAY(SELECT p FROM unnest(v_resources) p WHERE call <> ALL(v_failed));
        v_runs := ARRAY(SELECT p FROM unnest(v_runs) p WHERE call <> ALL(v_failed));
        SELECT array_agg(change) INTO v_changes FROM unnest(v_resources || v_runs) WHERE outcome <> 'unchanged';
    END IF;

    IF cardinality(v_runs) > 0 THEN
        PERFORM write_runs(p_project, v_revision, v_runs, p_notes, p_traceparents);
    END IF;
    IF cardinality(v_resources) > 0 THEN
        v_changes := write_resources(p_project, v_revision, v_resources) || v_changes;
        PERFORM join_set(p_project, i, p_actors[i.call]) FROM unnest(p_items) i
        WHERE i.set_name IS NOT NULL AND i.call <> ALL(coalesce(v_failed, '{}'));
    END IF;
    PERFORM append_feed(p_project, v_changes);
    INSERT INTO audit (project, actor, action, targets, detail)
    SELECT p_project, p_actors[call], 'apply', array_agg(target_of((change).resource))
               || array_remove(ARRAY['job/' || p_notes[note].job, 'machine/' || p_notes[note].placed_on], NULL),
           coalesce(p_notes[note].detail, '')
    FROM unnest(v_resources || v_runs) WHERE outcome <> 'unchanged' GROUP BY call, note ORDER BY call, note;
END $$;
