-- What dropping the table $1 would remove: a description, and the statement that restores it, or NULL if none does.
WITH target AS (
    SELECT oid, oid::regclass::text AS name, relowner, relacl, relrowsecurity, relforcerowsecurity, relispartition,
        relreplident, reloptions
    FROM pg_class WHERE oid = to_regclass($1)
),
dependents AS (
    SELECT DISTINCT classid, objid FROM pg_depend, target
    WHERE refclassid = 'pg_class'::regclass AND refobjid = target.oid AND deptype <> 'i'
),
privileges AS (
    SELECT '' AS columns, (aclexplode(coalesce(relacl, acldefault('r', relowner)))).* FROM target
    UNION ALL
    SELECT format(' (%I)', attname), (aclexplode(attacl)).* FROM pg_attribute, target
    WHERE attrelid = target.oid AND NOT attisdropped
),
statements AS (
    SELECT 1 AS step, pg_describe_object(classid, objid, 0) AS description, CASE classid
        WHEN 'pg_class'::regclass THEN pg_get_indexdef(objid)
        WHEN 'pg_trigger'::regclass THEN (
            SELECT pg_get_triggerdef(objid) FROM pg_trigger WHERE oid = objid AND tgenabled = 'O'
        )
        WHEN 'pg_statistic_ext'::regclass THEN pg_get_statisticsobjdef(objid)
        WHEN 'pg_constraint'::regclass THEN (
            SELECT format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(objid))
            FROM pg_constraint WHERE pg_constraint.oid = objid AND conrelid = target.oid
        )
    END AS statement
    FROM dependents, target
    UNION ALL
    SELECT 1, 'NOT NULL', format('ALTER TABLE %s ALTER COLUMN %I SET NOT NULL', name, attname)
    FROM pg_attribute, target WHERE attrelid = target.oid AND attnum > 0 AND attnotnull
    UNION ALL
    SELECT 1, 'a comment', format('COMMENT ON COLUMN %s.%I IS %L', name, attname, col_description(attrelid, attnum))
    FROM pg_attribute, target WHERE attrelid = target.oid AND col_description(attrelid, attnum) IS NOT NULL
    UNION ALL
    SELECT 1, 'its storage parameters', format('ALTER TABLE %s SET (%s)', name, array_to_string(reloptions, ', '))
    FROM target WHERE reloptions IS NOT NULL
    UNION ALL
    SELECT 1, 'its replica identity', CASE relreplident WHEN 'f' THEN format('ALTER TABLE %s REPLICA IDENTITY FULL', name) END
    FROM target WHERE relreplident <> 'd'
    UNION ALL
    SELECT 1, 'its row-level security', NULL FROM target WHERE relrowsecurity OR relforcerowsecurity
    UNION ALL
    SELECT 1, 'its attachment as a partition', NULL FROM target WHERE relispartition
    UNION ALL
    SELECT 2, 'its owner', format('ALTER TABLE %s OWNER TO %s', name, relowner::regrole) FROM target
    UNION ALL
    -- The new table starts with the default privileges, which may have been revoked from this one.
    SELECT DISTINCT 3, 'a revocation', format(
        'REVOKE ALL ON %s FROM %s', name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
    )
    FROM target, pg_default_acl, aclexplode(defaclacl) WHERE defaclobjtype = 'r'
    UNION ALL
    SELECT 4, 'a grant', format(
        'GRANT %s%s ON %s TO %s%s', privilege_type, columns, name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
        CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END
    )
    FROM privileges, target
)
SELECT description, statement FROM statements ORDER BY step, description
