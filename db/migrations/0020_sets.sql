-- Sets: which `apply --set` made a resource, so that a later one may prune it.

-- It is in the resource's own row, so it goes with a deletion, and no manifest can carry it.
ALTER TABLE resources ADD set_name text COLLATE "C";
CREATE INDEX resources_by_set ON resources (project, set_name) WHERE set_name IS NOT NULL;

ALTER TYPE apply_item ADD ATTRIBUTE set_name text;
