use std::sync::{Arc, atomic::AtomicUsize};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use http_body_util::{BodyExt, Full};
use outrigger_proto::v1::{BodyEnd, Frame, RequestHead, ResponseHead, frame::Kind};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{inbound::Inbound, *};

fn edge() -> (Arc<Link>, Tunnel, Frames) {
    let link = Link::for_edge();
    let (tunnel, frames) = link.attach(Class::Small).unwrap();
    (link, tunnel, frames)
}

/// One tunnel to a node that echoes. Gives the node's end, and what carries both directions until they end.
fn echoing(edge: &Arc<Link>, node: &Arc<Link>, class: Class) -> (Arc<Tunnel>, tokio::task::JoinHandle<()>) {
    let [(at_edge, down), (at_node, up)] = [edge, node].map(|link| link.attach(class).unwrap());
    let at_node = Arc::new(at_node);
    let own = at_node.clone();
    let down = down.for_each_concurrent(None, move |frame| {
        let accepted = own.receive(frame).unwrap();
        async move {
            if let Some(Accepted { body, mut reply, .. }) = accepted {
                reply.respond(ResponseHead::default()).await.unwrap();
                reply.pipe(body).await.unwrap();
            }
        }
    });
    let up = up.for_each(move |frame| {
        assert!(at_edge.receive(frame).unwrap().is_none());
        std::future::ready(())
    });
    (at_node, tokio::spawn(futures::future::join(down, up).map(drop)))
}

async fn echo((mut upload, mut download): (Sender, Receiver), bytes: u32) {
    let sent: Bytes = (0..bytes).map(|index| (index % 251) as u8).collect();
    download.response().await.unwrap();
    let (uploaded, received) = tokio::join!(upload.pipe(Full::new(sent.clone())), download.collect());
    assert_eq!(uploaded, Ok(()));
    assert!(received.unwrap().to_bytes() == sent);
}

fn frame(request: u64, sequence: u64, kind: Kind) -> Frame {
    Frame { request, sequence, kind: Some(kind) }
}

fn head() -> Kind {
    Kind::ResponseHead(ResponseHead::default())
}

#[tokio::test]
async fn a_large_body_echoes_whole_over_several_tunnels() {
    let (edge, node) = (Link::for_edge(), Link::for_node());
    let _tunnels = [Class::Small, Class::Bulk, Class::Bulk, Class::Bulk].map(|class| echoing(&edge, &node, class));
    echo(edge.request(RequestHead::default()).await.unwrap(), 5_000_000).await;
    assert_eq!(edge.in_flight(), 0);
}

#[tokio::test]
async fn a_retired_tunnel_takes_no_new_request_and_ends_after_its_last() {
    let (edge, node) = (Link::for_edge(), Link::for_node());
    let (old, carried) = echoing(&edge, &node, Class::Small);
    let lasting = edge.request(RequestHead::default()).await.unwrap();
    let _new = echoing(&edge, &node, Class::Small);
    old.retire();
    echo(edge.request(RequestHead::default()).await.unwrap(), 1000).await;
    let later =
        [edge.request(RequestHead::default()).await.unwrap(), edge.request(RequestHead::default()).await.unwrap()];
    assert!(!carried.is_finished());
    echo(lasting, 1_000_000).await;
    carried.await.unwrap();
    for request in later {
        echo(request, 1000).await;
    }
}

#[tokio::test]
async fn requests_spread_over_tunnels_and_loss_asks_for_as_many_as_there_are_requests() {
    let (link, tunnel, mut frames) = edge();
    let (_other, mut others) = link.attach(Class::Small).unwrap();
    let mut open = Vec::new();
    for _ in 0..6 {
        open.push(link.request(RequestHead::default()).await.unwrap());
    }
    assert_eq!([&mut frames, &mut others].map(|frames| std::iter::from_fn(|| frames.waiting()).count()), [3, 3]);
    tunnel.lost_packets();
    let node = Link::for_node();
    assert!(node.attach(Class::Small).unwrap().0.receive(frames.waiting().unwrap()).is_ok());
    assert_eq!(node.wanted().await, [6, 0]);
}

#[test]
fn retired_tunnels_count_towards_the_limit_until_they_end() {
    let link = Link::for_node();
    let mut tunnels: Vec<_> = std::iter::from_fn(|| link.attach(Class::Bulk).ok()).take(100).collect();
    assert_eq!(tunnels.len(), 48);
    tunnels[47].0.retire();
    assert!(link.is_full());
    tunnels.pop();
    assert!(link.attach(Class::Small).is_ok());
}

#[test]
fn a_sender_stops_at_its_credit() {
    let (link, tunnel, mut frames) = edge();
    let (mut sender, _receiver) = link.open().unwrap();
    let mut write = Box::pin(sender.write(vec![0; 3 * INITIAL_WINDOW].into()));
    let mut sent = || {
        assert!((&mut write).now_or_never().is_none());
        let frames = std::iter::from_fn(|| frames.next().now_or_never().flatten());
        frames.map(|frame| if let Some(Kind::Data(data)) = frame.kind { data.len() } else { 0 }).sum::<usize>()
    };
    assert_eq!(sent(), INITIAL_WINDOW);
    assert!(tunnel.receive(frame(1, 0, Kind::Credit(10))).is_ok());
    assert_eq!(sent(), 10);
}

#[test]
fn too_much_or_unasked_is_a_violation_but_late_is_not() {
    let (link, tunnel, _frames) = edge();
    let halves = link.open().unwrap();
    let receive = |request, sequence, kind| tunnel.receive(frame(request, sequence, kind)).map(drop);
    assert!(receive(2, 0, head()).is_err());
    assert_eq!(receive(1, 0, head()), Ok(()));
    assert_eq!(receive(1, 1, Kind::Data(vec![0; INITIAL_WINDOW].into())), Ok(()));
    assert_eq!(receive(1, 2, Kind::Data("x".into())), Err(Violation("more than its credit")));
    drop(halves);
    assert_eq!(receive(1, 3, Kind::Data("x".into())), Ok(()));
}

#[tokio::test]
async fn a_body_that_is_cut_short_is_an_error_and_a_dropped_request_is_cancelled() {
    let (link, tunnel, mut frames) = edge();
    drop(link.open().unwrap());
    assert!(matches!(frames.next().await.unwrap().kind, Some(Kind::Cancel(_))));

    let (_sender, mut body) = link.open().unwrap();
    assert!(tunnel.receive(frame(2, 0, head())).is_ok());
    link.close("the node left");
    body.response().await.unwrap();
    assert_eq!(body.collect().await.unwrap_err().to_string(), "the node left");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn frames_in_any_order_are_read_in_theirs(order in Just((0..12_u64).collect::<Vec<_>>()).prop_shuffle()) {
        let kind = |sequence| match sequence {
            0 => head(),
            11 => Kind::End(BodyEnd::default()),
            _ => Kind::Data(vec![sequence as u8].into()),
        };
        let (mut inbound, budget, mut read) = (Inbound::default(), AtomicUsize::new(0), Vec::new());
        for sequence in order {
            prop_assert_eq!(inbound.push(sequence, kind(sequence)), Ok(()));
            read.extend(std::iter::from_fn(|| inbound.pop(&budget)).map(|(kind, _)| kind));
        }
        prop_assert_eq!(read, (0..12).map(kind).collect::<Vec<_>>());
    }
}
