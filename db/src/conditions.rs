//! Troubles that last, such as a daemon that is down or a disk that is full. Alerts tell of each one's start and end.

use std::{collections::BTreeMap, time::SystemTime};

use outrigger_model::{
    Labels,
    kinds::{AlertEvent, to_json},
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Db, Result, parse_stored};

/// What the alerts of a condition say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detail {
    pub event: AlertEvent,
    pub summary: String,
    /// The summary of its end.
    pub recovery: String,
    pub reason: String,
    pub machine: Option<String>,
    /// What a rule's selector sees.
    pub labels: Labels,
}

/// By subject.
#[derive(Debug, Default)]
pub struct Conditions(pub BTreeMap<String, Detail>);

impl Conditions {
    pub(crate) fn columns(&self) -> (Vec<&str>, Vec<String>) {
        self.0.iter().map(|(subject, detail)| (subject.as_str(), to_json(detail))).unzip()
    }
}

/// A condition that has begun or ended since its last alert.
pub struct News {
    pub subject: String,
    pub holds: bool,
    pub since: SystemTime,
    pub detail: Detail,
}

impl Db {
    /// The subjects of those that hold, in order. The nil UUID is the source of a project's own.
    pub async fn conditions_of(&self, project: &str, source: Uuid) -> Result<Vec<String>> {
        let sql = "SELECT subject FROM conditions WHERE (project, source) = ($1, $2) AND holds ORDER BY 1";
        Ok(self.query(sql, &[&project, &source]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub async fn set_conditions(&self, project: &str, machine: Uuid, conditions: &Conditions) -> Result<()> {
        let (subjects, details) = conditions.columns();
        self.execute("SELECT set_conditions($1, $2, $3, $4)", &[&project, &machine, &subjects, &details]).await
    }

    pub async fn conditions_with_news(&self, project: &str) -> Result<Vec<News>> {
        let sql = "SELECT subject, holds, since, detail FROM conditions c WHERE project = $1
                   AND holds <> EXISTS (SELECT FROM troubles t WHERE (t.project, t.subject) = ($1, c.subject)) LIMIT 256";
        let read = |row: &tokio_postgres::Row| {
            let detail = parse_stored(row.get(3), || "a condition".into())?;
            Ok(News { subject: row.get(0), holds: row.get(1), since: row.get(2), detail })
        };
        self.query(sql, &[&project]).await?.iter().map(read).collect()
    }

    pub async fn prune_conditions(&self) -> Result<()> {
        self.execute("DELETE FROM conditions WHERE NOT holds AND since < now() - interval '1 day'", &[]).await
    }
}
