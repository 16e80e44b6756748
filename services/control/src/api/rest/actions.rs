//! What can be done with machines, daemons, secrets, alert rules and architectures.

use bytes::Bytes;
use data_encoding::HEXLOWER;
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_model::views::{DaemonLog, Items, Pinged, Refreshed, TestedTarget};
use outrigger_proto::v1::{
    ApproveRequest, ExportReceiptsRequest, ExportReceiptsResponse, GrantSshRequest, GrantSshResponse, PingNodeRequest,
    ReadDaemonLogRequest, ReceiptKeysRequest, ReconcileRequest, RefreshRequest, RejectRequest, RenameRequest,
    RevokeRequest, SetSecretRequest, TestAlertRuleRequest, alert_service_client::AlertServiceClient,
    architecture_service_client::ArchitectureServiceClient, daemon_service_client::DaemonServiceClient,
    machine_service_client::MachineServiceClient, secret_service_client::SecretServiceClient,
    ssh_service_client::SshServiceClient,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    input::{Json, NoQuery},
    output::Text,
    problem::Result,
};

pub async fn revoke(call: Call, _: NoQuery, _: ()) -> Result<()> {
    MachineServiceClient::new(call.rpc).revoke(RevokeRequest { project: call.project, machine: call.name }).await?;
    Ok(())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewName {
    name: String,
    /// Even if placements name the machine. They then match none until they are changed. Also takes a deleted machine's name, with the secrets and providers that are placed on it.
    #[serde(default)]
    force: bool,
}

pub async fn rename(call: Call, _: NoQuery, Json(NewName { name, force }): Json<NewName>) -> Result<()> {
    let request = RenameRequest { project: call.project, machine: call.name, name, force };
    MachineServiceClient::new(call.rpc).rename(request).await?;
    Ok(())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DaemonLogQuery {
    /// Whose log it is. It must be given.
    machine: String,
    /// To go on from an answer, give its `start` and its `offset`.
    start: i64,
    offset: u64,
    /// Begins each line with the time at which it was written.
    timestamps: bool,
}

pub async fn daemon_log(call: Call, query: DaemonLogQuery, _: ()) -> Result<Json<DaemonLog>> {
    let DaemonLogQuery { machine, start, offset, timestamps } = query;
    let request = ReadDaemonLogRequest { project: call.project, daemon: call.name, machine, start, offset };
    let chunks = DaemonServiceClient::new(call.rpc).read_daemon_log(request).await?.into_inner().chunks;
    let (start, offset) =
        chunks.last().map_or((start, offset), |last| (last.start, last.offset + last.data.len() as u64));
    let mut stamps = outrigger_model::stamps::Stamps::default();
    let bytes: Vec<u8> = chunks
        .into_iter()
        .flat_map(|it| if timestamps { stamps.add(it.written_ms, &it.data) } else { it.data.into() })
        .collect();
    Ok(Json(DaemonLog { text: String::from_utf8_lossy(&bytes).into(), start, offset }))
}

pub async fn ping(call: Call, _: NoQuery, _: ()) -> Result<Json<Pinged>> {
    let request = PingNodeRequest { project: call.project, machine: call.name.clone() };
    let micros = MachineServiceClient::new(call.rpc).ping_node(request).await?.into_inner().round_trip_us;
    Ok(Json(Pinged { machine: call.name, round_trip_ms: micros as f64 / 1000.0 }))
}

pub async fn refresh(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Refreshed>>> {
    let request = RefreshRequest { project: call.project, machine: call.name, cluster: String::new() };
    let results: Vec<_> =
        MachineServiceClient::new(call.rpc).refresh(request).await?.into_inner().try_collect().await?;
    Ok(Json(results.into_iter().collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Login {
    /// An Ed25519 key, as in a `.pub` file.
    public_key: String,
    /// By default, the first of the machine's users that the caller may be.
    #[serde(default)]
    user: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SshGrant {
    user: String,
    /// As in a `-cert.pub` file. It lets the key log in for five minutes.
    certificate: String,
    host_key: String,
    /// For `GET /m/MACHINE/ssh` at the gateway, with `Upgrade: outrigger-tcp`.
    gateway_token: String,
}

pub async fn grant_ssh(
    call: Call,
    _: NoQuery,
    Json(Login { public_key, user }): Json<Login>,
) -> Result<Json<SshGrant>> {
    let request = GrantSshRequest { project: call.project, machine: call.name, user, public_key, connects: true };
    let GrantSshResponse { user, certificate, host_key, gateway_token } =
        SshServiceClient::new(call.rpc).grant_ssh(request).await?.into_inner();
    Ok(Json(SshGrant { user, certificate, host_key, gateway_token }))
}

pub async fn set_secret(call: Call, _: NoQuery, value: Bytes) -> Result<()> {
    SecretServiceClient::new(call.rpc)
        .set_secret(SetSecretRequest { project: call.project, name: call.name, value })
        .await?;
    Ok(())
}

pub async fn test_alert_rule(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<TestedTarget>>> {
    let request = TestAlertRuleRequest { project: call.project, rule: call.name };
    Ok(Json(
        AlertServiceClient::new(call.rpc).test_alert_rule(request).await?.into_inner().targets.into_iter().collect(),
    ))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    /// As in `status.pendingPlan.id`.
    plan: String,
}

pub async fn approve(call: Call, _: NoQuery, Json(Decision { plan }): Json<Decision>) -> Result<()> {
    let architecture = call.reference();
    ArchitectureServiceClient::new(call.rpc).approve(ApproveRequest { architecture, plan }).await?;
    Ok(())
}

pub async fn reject(call: Call, _: NoQuery, Json(Decision { plan }): Json<Decision>) -> Result<()> {
    let architecture = call.reference();
    ArchitectureServiceClient::new(call.rpc).reject(RejectRequest { architecture, plan }).await?;
    Ok(())
}

pub async fn reconcile(call: Call, _: NoQuery, _: ()) -> Result<()> {
    let architecture = call.reference();
    ArchitectureServiceClient::new(call.rpc).reconcile(ReconcileRequest { architecture }).await?;
    Ok(())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ReceiptsQuery {
    /// Only those with a higher sequence number. Such an export cannot be verified by itself.
    after: u64,
}

pub async fn receipts(call: Call, ReceiptsQuery { after }: ReceiptsQuery, _: ()) -> Result<Text> {
    let request = ExportReceiptsRequest { architecture: call.reference(), after };
    let mut pages = ArchitectureServiceClient::new(call.rpc).export_receipts(request).await?.into_inner();
    // An error up to here can still be told as one.
    let first = pages.message().await?;
    let text = |page: ExportReceiptsResponse| page.lines.into_iter().map(|line| line + "\n").collect::<String>().into();
    Ok(Text(stream::iter(first.map(Ok)).chain(pages).map_ok(text).boxed()))
}

pub async fn receipt_keys(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<String>>> {
    let keys = ArchitectureServiceClient::new(call.rpc).receipt_keys(ReceiptKeysRequest {}).await?.into_inner().keys;
    Ok(Json(keys.iter().map(|key| HEXLOWER.encode(key)).collect()))
}
