//! What the nodes say of each provider, and the hosts and ports that each has.

use std::collections::HashMap;

use crate::{Db, Result, Stored};

pub struct ProviderReport {
    pub project: String,
    pub provider: Stored,
    /// How many nodes serve it.
    pub nodes: u32,
    /// Those that their origins have listed.
    pub models: Vec<String>,
    /// The first machine whose node cannot serve it, and why.
    pub trouble: Option<(String, String)>,
    /// It was applied with no placement, and is to be tied to a machine.
    pub is_unplaced: bool,
    /// It has no placement, and more than one machine has joined.
    pub is_ambiguous: bool,
}

impl Db {
    /// Those of these claims that some provider has, each with its project and its name.
    pub async fn claimants(&self, claims: &[&String]) -> Result<HashMap<String, (String, String)>> {
        let rows = self.query("SELECT claim, project, provider FROM claims WHERE claim = ANY($1)", &[&claims]).await?;
        Ok(rows.iter().map(|row| (row.get(0), (row.get(1), row.get(2)))).collect())
    }

    /// Every Model, by its project.
    pub async fn all_models(&self) -> Result<Vec<(String, Vec<Stored>)>> {
        let sql = "SELECT p.name, array_agg(r.model) FROM projects p, LATERAL (
            SELECT resource_of(r) AS model FROM resources r WHERE (project, kind) = (p.name, 'Model') OFFSET 0) r GROUP BY 1";
        Ok(self.query(sql, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// For every provider of every project. Also gives how many nodes that took reading.
    pub async fn provider_reports(&self) -> Result<(Vec<ProviderReport>, usize)> {
        let sql = "
            WITH providers AS MATERIALIZED (
                SELECT r.* FROM projects p, LATERAL (
                    SELECT project, name, unplaced, resource_of(r) FROM resources r WHERE (project, kind) = (p.name, 'Provider') OFFSET 0) r
            ), nodes AS MATERIALIZED (
                SELECT project, name, node FROM machines WHERE node_replica IS NOT NULL AND project IN (SELECT project FROM providers)
            ), served AS (
                SELECT project, provider, count(*) FROM nodes, jsonb_array_elements_text(node -> 'providers') provider GROUP BY 1, 2
            ), listed AS (
                SELECT project, key, array_agg(DISTINCT model) AS models
                FROM nodes, jsonb_each(node -> 'models'), jsonb_array_elements_text(value) model GROUP BY 1, 2
            ), troubled AS (
                SELECT DISTINCT ON (1, 2) project, key, name, value FROM nodes, jsonb_each_text(node -> 'troubles') ORDER BY 1, 2, 3
            )
            SELECT p.project, p.resource_of, coalesce(s.count, 0), t.name, t.value,
                   unplaced AND EXISTS (SELECT FROM machines m WHERE m.project = p.project AND revoked_at IS NULL OFFSET 1),
                   (SELECT count(*) FROM nodes), coalesce(l.models[:1024], '{}'), unplaced
            FROM providers p LEFT JOIN served s ON (s.project, s.provider) = (p.project, p.name)
                             LEFT JOIN listed l ON (l.project, l.key) = (p.project, p.name)
                             LEFT JOIN troubled t ON (t.project, t.key) = (p.project, p.name)";
        let rows = self.query(sql, &[]).await?;
        let reports = rows.iter().map(|row| ProviderReport {
            project: row.get(0),
            provider: row.get(1),
            nodes: row.get::<_, i64>(2) as u32,
            models: row.get(7),
            trouble: row.get::<_, Option<_>>(3).zip(row.get(4)),
            is_unplaced: row.get(8),
            is_ambiguous: row.get(5),
        });
        Ok((reports.collect(), rows.first().map_or(0, |row| row.get::<_, i64>(6) as usize)))
    }
}
