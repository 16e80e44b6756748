-- For each kind, the number that its operator chose when it last compared the mirror with its cluster.
ALTER TABLE operators ADD fences jsonb NOT NULL DEFAULT '{}';
