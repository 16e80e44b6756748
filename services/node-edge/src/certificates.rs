//! The gateway's certificates from ACME. Control orders them, and every edge answers the CA's challenges.

use std::{sync::Arc, time::Duration};

use outrigger_dial::{Backoff, explain};
use outrigger_proto::internal::v1::{
    FollowCertificatesRequest, GetChallengeRequest, edge_service_client::EdgeServiceClient,
};
use outrigger_runtime::WebTls;
use tonic::{Code, Status, transport::Channel};

/// While control cannot be reached, the gateway keeps the certificates that it has.
pub async fn follow(control: Channel, tls: Arc<WebTls>) {
    let client = EdgeServiceClient::new(control);
    let asked = client.clone();
    tls.answer_challenges(move |name| {
        let mut client = asked.clone();
        async move { Some(client.get_challenge(GetChallengeRequest { name }).await.ok()?.into_inner().digest.into()) }
    });
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        tokio::select! {
            // Control orders only what the user's own certificate does not cover.
            () = tls.files_changed() => {}
            result = receive(client.clone(), &tls, &mut backoff) => {
                match result {
                    Err(status) if status.code() == Code::Unimplemented => tls.keep_ordered(&[]),
                    Err(status) => tracing::debug!("no certificates from control: {}", explain(&status)),
                    Ok(()) => {}
                }
                backoff.wait().await;
            }
        }
    }
}

async fn receive(mut client: EdgeServiceClient<Channel>, tls: &WebTls, backoff: &mut Backoff) -> Result<(), Status> {
    let own = tls.own().map(|leaf| leaf.to_vec()).unwrap_or_default().into();
    let mut responses = client.follow_certificates(FollowCertificatesRequest { own }).await?.into_inner();
    backoff.connected();
    while let Some(response) = responses.message().await? {
        response.changed.into_iter().for_each(|(name, pem)| tls.set_ordered(name, &pem));
        response.all.inspect(|all| tls.keep_ordered(&all.names));
    }
    Ok(())
}
