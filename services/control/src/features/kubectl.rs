//! Whom a request to a cluster's Kubernetes API acts as. The edge only carries that, so it cannot choose it.

use outrigger_db::{Db, audit::NewEntry};
use outrigger_identity::signing;
use outrigger_model::{Kind, kubernetes};
use outrigger_proto::v1::{AdmitCallerRequest, AdmitCallerResponse, KubernetesCaller, Signed};
use tonic::{Code, Status};

use crate::{
    authz::{self, Authenticator, Subject, Target, Verb},
    features::{access, context::Context},
};

const ACTION: &str = "kubectl";

/// For the holder of a token whose target is a cluster.
pub fn sign_caller(context: &Context, subject: &Subject) -> Option<Signed> {
    let caller = KubernetesCaller {
        project: subject.project().to_owned(),
        cluster: kubernetes::cluster_of(&subject.token().target)?.to_owned(),
        token: subject.token().token.id.clone(),
        account: subject.account().to_owned(),
    };
    Some(context.keys.signer.get().sign(&caller))
}

/// It is an answer and no error, since the operator that asks has done nothing wrong.
fn refused(refusal_status: u32, why: &str) -> AdmitCallerResponse {
    AdmitCallerResponse { refusal: why.to_owned(), refusal_status, ..AdmitCallerResponse::default() }
}

async fn judge(db: &Db, subject: &Subject, cluster: &str) -> Result<AdmitCallerResponse, Status> {
    match access::cluster_for_kubectl(db, subject, cluster).await {
        Ok(found) => Ok(AdmitCallerResponse {
            user: subject.person().map_or_else(|| format!("token/{}", subject.account()), str::to_owned),
            groups: authz::kubernetes_groups(subject, cluster, &found.labels.0).into_iter().collect(),
            all_groups: authz::is_built_in(subject, Verb::Kubectl, Target::Kind(Kind::Cluster)),
            ..AdmitCallerResponse::default()
        }),
        Err(status) if matches!(status.code(), Code::PermissionDenied | Code::NotFound) => {
            Ok(refused(403, status.message()))
        }
        Err(status) => Err(status),
    }
}

/// Answers the operator of one cluster.
pub async fn admit(
    context: &Context,
    auth: &Authenticator,
    operator: &Subject,
    AdmitCallerRequest { caller, audit, has_begun }: AdmitCallerRequest,
) -> Result<AdmitCallerResponse, Status> {
    let (project, cluster) = (operator.project(), operator.cluster());
    let caller = signing::verify(&caller.unwrap_or_default(), &context.keys.signer.get().public_keys());
    let is_for_it = |caller: &KubernetesCaller| caller.project == project && caller.cluster == cluster;
    let Some(caller) = caller.ok().filter(is_for_it) else {
        return Ok(refused(401, "control has not signed this caller for this cluster"));
    };
    let is_current = has_begun || auth.find(&caller.token).await?.is_some();
    let Some(subject) = auth.find(&caller.account).await?.filter(|_| is_current) else {
        return Ok(refused(401, "the token or the sign-in was revoked, or has expired"));
    };
    let answer = judge(&context.db, &subject, cluster).await?;
    if !audit.is_empty() {
        if let Err(status) = context.audited_reads.spend(subject.account()) {
            return Ok(refused(429, status.message()));
        }
        let entry = NewEntry {
            project: project.to_owned(),
            actor: subject.actor(),
            action: ACTION.into(),
            targets: vec![kubernetes::target(cluster)],
            refused: !answer.refusal.is_empty(),
            detail: audit,
        };
        context.db.audit(&[entry]).await?;
    }
    Ok(answer)
}
