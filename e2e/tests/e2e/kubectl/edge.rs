//! An edge that was taken over. The test has its keys, and puts frames on the tunnel of a real operator.

use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use outrigger_client::{Client, Kind, Resource, Role};
use outrigger_e2e::{Stack, eventually, in_time};
use outrigger_identity::{
    Peer,
    PeerRole::{Control, NodeEdge},
    random_hex,
    signing::Signer,
};
use outrigger_proto::{
    internal::v1::{
        CheckTokenRequest, authority_service_client::AuthorityServiceClient,
        replica_service_client::ReplicaServiceClient,
    },
    v1::{BodyEnd, Frame, Header, KubernetesCaller, RequestHead, Signed, frame},
};
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;

use super::site::{Person, Site, ana_there, reviewed};

#[derive(Debug, PartialEq)]
enum Answer {
    /// Whom the API server took the request for.
    As(Value),
    Status(u32),
    BrokenOff,
}

struct Edge<'a> {
    stack: &'a Stack,
    operator: Peer,
}

impl Edge<'_> {
    /// What control gives an edge that shows it this.
    async fn check(&self, secret: &str) -> Result<Option<Signed>, Code> {
        let channel = self.stack.dial(Control, Some(&self.stack.service_keys(NodeEdge)));
        let answer =
            AuthorityServiceClient::new(channel).check_token(CheckTokenRequest { secret: secret.into() }).await;
        answer.map(|answer| answer.into_inner().kubernetes_caller).map_err(|status| status.code())
    }

    /// What it gets when this client calls a cluster through it.
    async fn caller(&self, client: &Client, cluster: &str) -> Signed {
        let token = client.token_for(&format!("cluster/{cluster}")).await.unwrap().0;
        self.check(&token).await.unwrap().unwrap()
    }

    async fn whoami(&self, caller: Option<&Signed>, headers: &[(&str, &str)]) -> Answer {
        let header =
            |(name, value): &(&str, &str)| Header { name: (*name).into(), value: value.as_bytes().to_vec().into() };
        let head = RequestHead {
            provider: format!("{}/", self.operator.uid),
            method: "POST".into(),
            target: "/apis/authentication.k8s.io/v1/selfsubjectreviews".into(),
            headers: headers.iter().chain(&[("content-type", "application/json")]).map(header).collect(),
            kubernetes_caller: caller.cloned(),
            ..Default::default()
        };
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}).to_string();
        let kinds =
            [frame::Kind::RequestHead(head), frame::Kind::Data(review.into()), frame::Kind::End(BodyEnd::default())];
        let frames: Vec<_> = kinds
            .into_iter()
            .zip(0..)
            .map(|(kind, sequence)| Frame { request: 1, sequence, kind: Some(kind) })
            .collect();
        let mut replica =
            ReplicaServiceClient::new(self.stack.dial(NodeEdge, Some(&self.stack.service_keys(NodeEdge))));
        let mut inbound = replica.relay(stream::iter(frames).chain(stream::pending())).await.unwrap().into_inner();

        let (mut status, mut body) = (0, Vec::new());
        loop {
            match in_time("an answer", inbound.message()).await.unwrap().unwrap().kind {
                Some(frame::Kind::ResponseHead(head)) => {
                    assert!(!head.end, "{head:?} has no body");
                    status = head.status;
                }
                Some(frame::Kind::Data(data)) => body.extend_from_slice(&data),
                Some(frame::Kind::End(_)) => break,
                Some(frame::Kind::Cancel(_) | frame::Kind::Refusal(_)) => return Answer::BrokenOff,
                _ => {}
            }
        }
        let body: Value = serde_json::from_slice(&body).unwrap();
        if body["kind"] == "Status" { Answer::Status(status) } else { Answer::As(reviewed(&body)) }
    }
}

#[tokio::test]
async fn the_edge_cannot_choose_whom_a_request_acts_as() {
    let start = Stack::start_with(&["--no-agent"], &[("CONTROL__CLUSTERS__OFFLINE_AFTER", "8s")]);
    let (stack, site) = tokio::join!(start, Site::start("berlin"));
    site.join(&stack).await;
    let (mut operator, ana) = (site.operator().await, Person::ana(&stack).await);
    site.answers(&stack, 200, "gitVersion").await;
    let status = stack.get(Kind::Cluster, "berlin").await.status;
    let edge = Edge { stack: &stack, operator: Peer::of_operator(status["operatorToken"].as_str().unwrap()) };

    let hers = edge.caller(&stack.client_as(&ana.token), "berlin").await;
    let owners = edge.caller(&stack.client, "berlin").await;
    let owner = KubernetesCaller::decode(owners.payload.clone()).unwrap();
    let groups = ["developers", "readers", "system:authenticated"];
    let as_owner = Answer::As(json!({"username": format!("outrigger:token/{}", owner.account), "groups": groups}));
    assert_eq!(edge.whoami(Some(&owners), &[]).await, as_owner);

    // Its own headers count for nothing, even those that the cluster would take from the operator.
    let admin = format!("Bearer {}", site.admin_kubeconfig()["users"][0]["user"]["token"].as_str().unwrap());
    let own = [
        ("authorization", admin.as_str()),
        ("impersonate-user", "outrigger:bob@example.com"),
        ("Impersonate-Group", "readers"),
        ("impersonate-uid", "1"),
        ("impersonate-extra-scopes", "all"),
        ("x-remote-user", "admin"),
        ("x-remote-group", "system:masters"),
        // A proxy that obeyed this last would be left with the operator's own identity.
        ("connection", "impersonate-user, impersonate-group"),
    ];
    for headers in own.chunks(1).chain([&own[..], &[]]) {
        assert_eq!(edge.whoami(Some(&hers), headers).await, Answer::As(ana_there()), "{headers:?}");
    }
    for headers in [&own[..1], &own[1..3], &[]] {
        let answer = edge.whoami(None, headers).await;
        assert!(matches!(answer, Answer::Status(401) | Answer::BrokenOff), "{headers:?}: {answer:?}");
    }

    let empty = |kind, name: &str| Resource::new(kind, name, json!({}));
    stack.client.apply(&[empty(Kind::Project, "other"), empty(Kind::Cluster, "paris")]).await.unwrap();
    let neighbour = stack.client_as(&stack.token(Role::Owner, "other", "").await).in_project("other");
    neighbour.apply(&[empty(Kind::Cluster, "berlin")]).await.unwrap();
    let stranger = Signer::parse(&random_hex::<32>()).unwrap();
    for (what, caller) in [
        ("no signature", Signed { payload: owners.payload.clone(), ..Signed::default() }),
        ("a changed payload", Signed { payload: owners.payload.clone(), signature: hers.signature.clone() }),
        ("another key", stranger.sign(&owner)),
        ("another cluster", edge.caller(&stack.client, "paris").await),
        ("another project", edge.caller(&neighbour, "berlin").await),
    ] {
        assert_eq!(edge.whoami(Some(&caller), &own[..1]).await, Answer::Status(401), "{what}");
    }

    // Neither the ids that it has seen nor another caller's token get it a signed caller.
    let secret = stack.client.token_for("cluster/berlin").await.unwrap().0;
    let (start, end) = secret.split_at(secret.len() - 8);
    let guess = format!("{start}{}{}", if end.starts_with('0') { '1' } else { '0' }, &end[1..]);
    for wrong in ["", owner.token.as_str(), owner.account.as_str(), guess.as_str()] {
        assert_eq!(edge.check(wrong).await, Err(Code::NotFound));
    }
    for shown in [stack.fact("/gatewayToken"), stack.client.token_for("fleet").await.unwrap().0] {
        assert_eq!(edge.check(&shown).await, Ok(None));
        assert!(stack.client_as(&shown).token_for("cluster/berlin").await.is_err());
    }

    // A caller that it has kept is good only as long as the token.
    stack.client.revoke_token(&ana.token_id).await.unwrap();
    let refused = async || Some(edge.whoami(Some(&hers), &[]).await).filter(|it| *it != Answer::As(ana_there()));
    let answer = eventually("her caller is refused", refused).await;
    assert!(matches!(answer, Answer::Status(401 | 403)), "{answer:?}");
    assert_eq!(edge.whoami(Some(&owners), &[]).await, as_owner);

    operator.stop(Signal::SIGKILL).await;
    site.answers(&stack, 503, "is offline").await;
}
