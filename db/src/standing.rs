//! Standing orders: what each machine is to do by itself, and what it has reported.

use std::{collections::HashMap, time::SystemTime};

use outrigger_model::{Kind, Labels};
use outrigger_proto::v1::MachineReport;
use postgres_types::{Json, ToSql};
use prost::Message;
use serde_json::Value;
use tokio_postgres::Row;
use uuid::Uuid;

use crate::{Db, Error, Hint, Result, Stored, conditions::Conditions};

/// A project that needs rounds.
pub struct Project {
    pub name: String,
    /// JSON.
    pub memory: String,
    version: Uuid,
}

/// A machine that has not been revoked.
pub struct Standing {
    pub project: String,
    pub machine: Stored,
    /// JSON.
    pub posting: String,
    pub report: Option<MachineReport>,
    pub reported_at: Option<SystemTime>,
    /// When this was read, by the database's clock.
    pub now: SystemTime,
}

#[derive(Clone, Debug, ToSql)]
#[postgres(name = "standing_version")]
pub struct Version {
    pub version: String,
    pub name: String,
    pub labels: Json<Labels>,
    pub spec: String,
}

/// What one round has decided.
pub struct Step {
    /// Absent if the project needs no more rounds.
    pub memory: Option<String>,
    pub new_versions: Vec<Version>,
    pub kept_versions: Vec<String>,
    /// Those that have changed, by machine.
    pub postings: Vec<(Uuid, String)>,
    pub conditions: Conditions,
}

const STANDING: &str = "
    SELECT m.project, r.resource_of, coalesce(s.posting, '{}'), s.report, s.reported_at, now()
    FROM machines m LEFT JOIN standing s ON s.machine = m.uid, LATERAL (
        SELECT resource_of(r) FROM resources r WHERE (project, kind, cluster, namespace, name) = (m.project, 'Machine', '', '', m.name) OFFSET 0) r
    WHERE m.revoked_at IS NULL";

fn standing(row: &Row) -> Result<Standing> {
    let machine: Stored = row.get(1);
    let report = row.get::<_, Option<&[u8]>>(3).map(MachineReport::decode).transpose();
    let report = report.map_err(|_| Error::Unreadable(format!("the report of machine {}", machine.name)))?;
    Ok(Standing { project: row.get(0), machine, posting: row.get(2), report, reported_at: row.get(4), now: row.get(5) })
}

impl Db {
    /// All of them, or the one that is named.
    pub async fn standing_projects(&self, only: Option<&str>) -> Result<Vec<Project>> {
        let sql = "SELECT project, memory, version FROM standing_projects WHERE project = coalesce($1, project)";
        let rows = self.query(sql, &[&only]).await?;
        Ok(rows.iter().map(|row| Project { name: row.get(0), memory: row.get(1), version: row.get(2) }).collect())
    }

    /// By name.
    pub async fn standings(&self, project: &str) -> Result<Vec<Standing>> {
        let sql = format!("{STANDING} AND m.project = $1 ORDER BY m.name COLLATE \"C\"");
        self.query(&sql, &[&project]).await?.iter().map(standing).collect()
    }

    /// Nothing, if the machine is revoked or held.
    pub async fn standing(&self, machine: Uuid) -> Result<Option<Standing>> {
        let sql = format!("{STANDING} AND m.uid = $1 AND NOT m.held");
        self.query_opt(&sql, &[&machine]).await?.as_ref().map(standing).transpose()
    }

    pub async fn version_names(&self, project: &str) -> Result<Vec<String>> {
        let rows = self.query("SELECT version FROM standing_versions WHERE project = $1", &[&project]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    pub async fn versions(&self, project: &str, names: &[&str]) -> Result<HashMap<String, Version>> {
        let sql = "SELECT version, name, labels, spec FROM standing_versions WHERE project = $1 AND version = ANY($2)";
        let read = |row: &Row| Version { version: row.get(0), name: row.get(1), labels: row.get(2), spec: row.get(3) };
        Ok(self.query(sql, &[&project, &names]).await?.iter().map(|row| (row.get(0), read(row))).collect())
    }

    /// Says whether it counted.
    pub async fn step_standing(&self, project: &Project, step: &Step) -> Result<bool> {
        let (machines, postings): (Vec<_>, Vec<_>) = step.postings.iter().map(|(uid, json)| (*uid, json)).unzip();
        let (subjects, details) = step.conditions.columns();
        let sql = "SELECT step_standing($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let values: crate::pool::Params<'_> = &[
            &project.name,
            &project.version,
            &step.memory,
            &step.new_versions,
            &step.kept_versions,
            &machines,
            &postings,
            &subjects,
            &details,
        ];
        let counted = self.query_one(sql, values).await?.get(0);
        self.hints().send(machines.into_iter().map(Hint::Orders));
        Ok(counted)
    }

    pub async fn record_report(&self, before: &Standing, report: &MachineReport, usage: &str) -> Result<()> {
        let sql = "INSERT INTO standing (machine, report, usage, reported_at) VALUES ($1, $2, $3, now())
                   ON CONFLICT (machine) DO UPDATE SET report = $2, usage = $3, reported_at = now()";
        self.execute(sql, &[&before.machine.uid, &report.encode_to_vec(), &usage]).await?;
        self.hints().send((before.report.as_ref() != Some(report)).then_some(Hint::Standing));
        Ok(())
    }

    pub async fn record_facts(&self, project: &str, machine: Uuid, facts: &Value, trouble: Option<&str>) -> Result<()> {
        self.execute("SELECT record_facts($1, $2, $3, $4)", &[&project, &machine, facts, &trouble]).await?;
        self.hints().changed(project, [Kind::Machine]);
        Ok(())
    }

    /// As JSON, for those of these machines that have told it.
    pub async fn usage_of(&self, machines: &[Uuid]) -> Result<HashMap<Uuid, String>> {
        let sql = "SELECT machine, usage FROM standing WHERE machine = ANY($1) AND usage IS NOT NULL";
        Ok(self.query(sql, &[&machines]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }
}
