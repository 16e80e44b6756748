-- All that the role $1 can do in this database, through PUBLIC and through other roles too,
-- in the words of a GRANT. What every role may do to the system catalogs is left out. $1 may be `public`.
WITH schemas AS (
    SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
), relations AS (
    SELECT c.oid, c.relkind, c.relowner FROM pg_class c JOIN schemas s ON s.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
      AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, c.oid, 'e'))
)
SELECT format('%s ON TABLE %s', privilege, oid::regclass)
FROM relations, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}'::text[]) privilege
WHERE relkind <> 'S' AND has_table_privilege($1, oid, privilege)
UNION ALL
SELECT format('%s (%s) ON TABLE %s', privilege, (
    SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute
    WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped AND has_column_privilege($1, oid, attnum, privilege)
), oid::regclass)
FROM relations, unnest('{SELECT,INSERT,UPDATE,REFERENCES}'::text[]) privilege
WHERE relkind <> 'S' AND has_any_column_privilege($1, oid, privilege) AND NOT has_table_privilege($1, oid, privilege)
UNION ALL
SELECT format('GRANT OPTION ON TABLE %s', oid::regclass) FROM relations
WHERE relkind <> 'S' AND has_table_privilege($1, oid, 'SELECT WITH GRANT OPTION, INSERT WITH GRANT OPTION, UPDATE WITH GRANT OPTION, DELETE WITH GRANT OPTION')
UNION ALL
SELECT format('%s ON SEQUENCE %s', privilege, oid::regclass)
FROM relations, unnest('{USAGE,SELECT,UPDATE}'::text[]) privilege
WHERE CASE relkind WHEN 'S' THEN has_sequence_privilege($1, oid, privilege) END
UNION ALL
-- A system function has an ACL only if it is kept from PUBLIC, or was taken from it as the large-object ones are.
SELECT format('EXECUTE ON FUNCTION %s', p.oid::regprocedure) FROM pg_proc p
WHERE (p.pronamespace IN (SELECT oid FROM schemas) OR p.proacl IS NOT NULL OR p.proname IN ('lo_creat', 'lo_create', 'lo_from_bytea'))
  AND has_function_privilege($1, p.oid, 'EXECUTE')
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = ('pg_proc'::regclass, p.oid, 'e'))
UNION ALL
SELECT format('%s ON SCHEMA %s', privilege, nspname) FROM schemas, unnest('{USAGE,CREATE}'::text[]) privilege
WHERE has_schema_privilege($1, oid, privilege) AND (nspname, privilege) <> ('public', 'USAGE')
UNION ALL
SELECT format('%s ON DATABASE %s', privilege, current_database()) FROM unnest('{CREATE,TEMPORARY}'::text[]) privilege
WHERE has_database_privilege($1, current_database(), privilege)
UNION ALL
SELECT attribute FROM pg_roles, LATERAL (
    VALUES ('SUPERUSER', rolsuper), ('CREATEROLE', rolcreaterole), ('CREATEDB', rolcreatedb),
           ('REPLICATION', rolreplication), ('BYPASSRLS', rolbypassrls)) a (attribute, held)
WHERE rolname = $1 AND held
UNION ALL
SELECT format('MEMBER OF %s', roleid::regrole) FROM pg_auth_members WHERE member = (SELECT oid FROM pg_roles WHERE rolname = $1)
