//! What a restore does to the database, around `pg_restore`.
//!
//! [`begin`] leaves a mark, and the next `migrate` that finds it sets the data right in the transaction that gives the
//! services their grants. So no service ever sees the data as it was dumped, however the restore is interrupted.

use anyhow::ensure;
use tokio_postgres::Transaction;

use crate::{Error, Result, Target};

const MARKED: &str = "SELECT to_regnamespace('outrigger_restoring') IS NOT NULL";

/// Refuses a database that holds an Outrigger. What an interrupted restore left is no such thing.
pub async fn check_empty(database: &Target) -> anyhow::Result<()> {
    let (client, _connection) = database.connect().await?;
    let sql = format!("SELECT to_regnamespace('outrigger') IS NULL OR ({MARKED}), current_database()::text");
    let row = client.query_one(&sql, &[]).await.map_err(Error::from)?;
    ensure!(
        row.get::<_, bool>(0),
        "database {} holds an Outrigger already; restore into an empty one",
        row.get::<_, &str>(1)
    );
    Ok(())
}

pub async fn begin(owner: &Target) -> anyhow::Result<()> {
    check_empty(owner).await?;
    let (client, _connection) = owner.connect().await?;
    let sql = "CREATE SCHEMA IF NOT EXISTS outrigger_restoring; DROP SCHEMA IF EXISTS outrigger CASCADE";
    Ok(client.batch_execute(sql).await.map_err(Error::from)?)
}

/// Otherwise `migrate` would make an empty system where the user expects their own.
pub(crate) async fn check_whole(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let sql = format!("SELECT to_regnamespace('outrigger') IS NULL AND ({MARKED})");
    let unfinished: bool = transaction.query_one(&sql, &[]).await.map_err(Error::from)?.get(0);
    ensure!(!unfinished, "a restore into this database did not finish; run `outrigger restore` again");
    Ok(())
}

pub(crate) async fn finish(transaction: &Transaction<'_>) -> Result<()> {
    if transaction.query_one(MARKED, &[]).await?.get(0) {
        transaction.batch_execute(include_str!("restore.sql")).await?;
    }
    Ok(())
}
