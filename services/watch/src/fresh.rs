//! The rows that control passes on as it commits them.

use std::time::Duration;

use async_stream::stream;
use futures::Stream;
use outrigger_db::{Db, fresh::FreshRow};
use outrigger_dial::Backoff;
use outrigger_model::Kind;
use outrigger_proto::internal::v1::{FollowRowsRequest, feed_service_client::FeedServiceClient};
use tonic::transport::Channel;

/// It never ends. While control cannot be reached it gives nothing, and the feed is read from the database alone.
pub fn rows(control: Channel, db: Db, project: String, kind: Kind) -> impl Stream<Item = FreshRow> {
    let (mut control, mut backoff) = (FeedServiceClient::new(control), Backoff::up_to(Duration::from_secs(10)));
    stream! {
        loop {
            // A standby would not know the cursor of a row that had overtaken it.
            if matches!(db.is_standby().await, Ok(false))
                && let Ok(mut rows) = control.follow_rows(FollowRowsRequest { project: project.clone(), kind: kind.to_string() }).await
            {
                backoff.connected();
                while let Ok(Some(message)) = rows.get_mut().message().await {
                    if let Some(row) = FreshRow::parse(&message.row) {
                        yield row;
                    }
                }
            }
            backoff.wait().await;
        }
    }
}
