use std::{
    pin::Pin,
    sync::{Arc, atomic::AtomicUsize},
};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt};
use http_body_util::{BodyExt, Full};
use outrigger_proto::v1::{BodyEnd, Frame, RequestHead, ResponseHead, frame::Kind};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{inbound::Inbound, *};

type Frames = Pin<Box<dyn Stream<Item = Frame> + Send>>;

fn edge() -> (Arc<Link>, Frames) {
    let link = Link::for_edge();
    let frames = link.attach(false).unwrap().boxed();
    (link, frames)
}

fn frame(request: u64, sequence: u64, kind: Kind) -> Frame {
    Frame { request, sequence, kind: Some(kind) }
}

fn head() -> Kind {
    Kind::ResponseHead(ResponseHead::default())
}

#[tokio::test]
async fn a_large_body_echoes_whole_over_two_tunnels() {
    let (edge, node) = (Link::for_edge(), Link::for_node());
    let mut tasks = tokio::task::JoinSet::new();
    for (from, to, bulk) in [(&edge, &node, false), (&edge, &node, true), (&node, &edge, false), (&node, &edge, true)] {
        let to = to.clone();
        tasks.spawn(from.attach(bulk).unwrap().for_each_concurrent(None, move |frame| {
            let accepted = to.receive(frame).unwrap();
            async move {
                if let Some(Accepted { body, mut reply, .. }) = accepted {
                    reply.respond(ResponseHead::default()).await.unwrap();
                    reply.pipe(body).await.unwrap();
                }
            }
        }));
    }
    let sent: Bytes = (0..5_000_000_u32).map(|index| (index % 251) as u8).collect();
    let (mut upload, mut download) = edge.open().unwrap();
    upload.request(RequestHead::default()).await.unwrap();
    download.response().await.unwrap();
    let (uploaded, received) = tokio::join!(upload.pipe(Full::new(sent.clone())), download.collect());
    assert_eq!(uploaded, Ok(()));
    assert!(received.unwrap().to_bytes() == sent);
    drop(upload);
    assert_eq!(edge.in_flight(), 0);
}

#[test]
fn a_sender_stops_at_its_credit() {
    let (link, mut frames) = edge();
    let (mut sender, _receiver) = link.open().unwrap();
    let mut write = Box::pin(sender.write(vec![0; 3 * INITIAL_WINDOW].into()));
    let mut sent = || {
        assert!((&mut write).now_or_never().is_none());
        let frames = std::iter::from_fn(|| frames.next().now_or_never().flatten());
        frames.map(|frame| if let Some(Kind::Data(data)) = frame.kind { data.len() } else { 0 }).sum::<usize>()
    };
    assert_eq!(sent(), INITIAL_WINDOW);
    assert!(link.receive(frame(1, 0, Kind::Credit(10))).is_ok());
    assert_eq!(sent(), 10);
}

#[test]
fn too_much_or_unasked_is_a_violation_but_late_is_not() {
    let (link, _frames) = edge();
    let halves = link.open().unwrap();
    let receive = |request, sequence, kind| link.receive(frame(request, sequence, kind)).map(drop);
    assert!(receive(2, 0, head()).is_err());
    assert_eq!(receive(1, 0, head()), Ok(()));
    assert_eq!(receive(1, 1, Kind::Data(vec![0; INITIAL_WINDOW].into())), Ok(()));
    assert_eq!(receive(1, 2, Kind::Data("x".into())), Err(Violation("more than its credit")));
    drop(halves);
    assert_eq!(receive(1, 3, Kind::Data("x".into())), Ok(()));
}

#[tokio::test]
async fn a_body_that_is_cut_short_is_an_error_and_a_dropped_request_is_cancelled() {
    let (link, mut frames) = edge();
    drop(link.open().unwrap());
    assert!(matches!(frames.next().await.unwrap().kind, Some(Kind::Cancel(_))));

    let (_sender, mut body) = link.open().unwrap();
    assert!(link.receive(frame(2, 0, head())).is_ok());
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
