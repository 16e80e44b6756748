-- Lets a run begin that was in no queue.
CREATE OR REPLACE FUNCTION enqueue(p_run bigint) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO queue SELECT lane, due, id FROM runs WHERE id = p_run AND lane IS NOT NULL;
    IF NOT FOUND THEN
        INSERT INTO rollouts (run) SELECT id FROM runs WHERE id = p_run AND steps IS NULL;
        INSERT INTO workflows (run, project) SELECT id, project FROM runs WHERE id = p_run AND steps IS NOT NULL;
    END IF;
END $$;
