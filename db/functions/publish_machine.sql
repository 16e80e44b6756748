CREATE OR REPLACE FUNCTION publish_machine(p_revision bigint, m machines) RETURNS change[] LANGUAGE sql
    RETURN set_status(m.project, p_revision, 'Machine', m.name, machine_status(m));
