-- How the audit log names a resource.
CREATE OR REPLACE FUNCTION target_of(r resource) RETURNS text LANGUAGE sql STABLE
    RETURN concat_ws('/', lower(r.kind), nullif(r.cluster, ''), nullif(r.namespace, ''), r.name);
