//! Getting, listing and watching the objects of one kind.

use std::sync::Arc;

use async_stream::{stream, try_stream};
use bytes::Bytes;
use futures::{StreamExt, future::OptionFuture, stream};
use outrigger_access::Grant;
use outrigger_db::{
    Stored,
    feed::Cursor,
    resources::{After, Filter},
};
use outrigger_model::{kubernetes, names::quoted};
use outrigger_proto::{Reason, internal::v1::ExchangeResponse, v1::event::Type};
use outrigger_runtime::{Counted, StreamPermit, grpc::Replies};
use tonic::Status;

use super::{
    Body,
    form::{Form, line},
    http_status,
    request::Objects,
    version::Version,
    whole,
};
use crate::{
    event::Entry,
    initial::List,
    recent::Changes,
    service::Watch,
    watcher::{News, Watcher},
};

const LARGEST_PAGE: usize = 1000;

/// A request that may be answered.
pub struct Reading {
    pub watch: Arc<Watch>,
    pub grant: Arc<Grant>,
    pub filter: Filter,
    pub asked: Objects,
    pub form: Form,
}

/// What a watch sends before any change.
#[derive(Default)]
struct Opening {
    list: Option<List>,
    permit: Option<StreamPermit>,
    last: Bytes,
}

fn part(body: impl Into<Bytes>) -> ExchangeResponse {
    ExchangeResponse { body: body.into(), ..ExchangeResponse::default() }
}

fn up_to(at: Cursor, events: impl Into<Bytes>) -> ExchangeResponse {
    ExchangeResponse { resume: Version::from(at).to_string(), ..part(events) }
}

fn error_event(status: &Status) -> ExchangeResponse {
    part(line("ERROR", &kubernetes::status(http_status(status), status.message())))
}

impl Reading {
    pub async fn answer(self) -> Result<Body, Status> {
        match &self.asked.name {
            _ if self.asked.is_watch => self.watch().await,
            Some(name) => self.get(name).await,
            None if self.asked.is_exact => Err(Reason::CursorExpired
                .status("the fleet lists only what is there now, and not an exact resourceVersion")),
            None if self.asked.limit == 0 && self.asked.continue_.is_empty() => self.list().await,
            None => self.page().await,
        }
    }

    async fn get(&self, name: &str) -> Result<Body, Status> {
        let mut found = self.watch.db.list(&self.filter, &After::default(), 1).await?.resources;
        let found = found.pop().filter(|it| it.namespace == self.filter.namespace && self.asked.choice.has(it));
        let absent = || Reason::NotFound.status(format!("{} {} not found", self.asked.plural, quoted(name)));
        let found = found.ok_or_else(absent)?;
        Ok(whole(&self.form.one(&found, Version::of_object(found.revision))?))
    }

    fn item(&self, stored: &Stored) -> Result<Option<Bytes>, Status> {
        let item = self.asked.choice.has(stored).then(|| self.form.item(stored, Version::of_object(stored.revision)));
        Ok(item.transpose()?.map(|item| item.to_string().into()))
    }

    /// All of them, as they were at one revision.
    async fn list(self) -> Result<Body, Status> {
        let permit = self.watch.lists.acquire(self.grant.account())?;
        let (mut list, at) = self.watch.lister.list(&self.filter, |stored, _| self.item(&stored)).await?;
        let [start, end] = self.form.around_items(at.into(), None);
        Ok(Box::pin(try_stream! {
            let _permit = permit;
            yield part(start);
            let mut comma = &b""[..];
            while let Some(items) = list.next_some()? {
                yield part([std::mem::replace(&mut comma, b","), &items.join(&b',')].concat());
            }
            yield part(end);
        }))
    }

    /// Each page has the first one's version, so a watch from that misses nothing. It may repeat what a later page showed.
    async fn page(self) -> Result<Body, Status> {
        let (version, after) = match self.asked.continue_.as_str() {
            "" => (self.watch.db.head(&self.filter.project).await?.into(), After::default()),
            token => {
                let (version, after) = After::from_token(token)
                    .ok_or_else(|| Reason::Invalid.status("that is not a continue token; take one from a list"))?;
                (Version::parse(&version)?, after)
            }
        };
        let limit = Some(self.asked.limit).filter(|limit| (1..LARGEST_PAGE).contains(limit)).unwrap_or(LARGEST_PAGE);
        let page = self.watch.db.list(&self.filter, &after, limit).await?;
        let next = page.next.map(|after| after.to_token(&version.to_string()));
        let items = page.resources.iter().filter_map(|stored| self.item(stored).transpose());
        let items = items.collect::<Result<Vec<_>, _>>()?.join(&b',');
        let [start, end] = self.form.around_items(version, next);
        Ok(stream::iter([part(start), part(items), part(end)]).map(Ok).boxed())
    }

    fn event(&self, r#type: Type, stored: &Stored, version: Version) -> Result<Bytes, Status> {
        Ok(line(r#type.as_str_name().trim_start_matches("TYPE_"), &self.form.one(stored, version)?))
    }

    async fn open(&self, watcher: &Watcher) -> Result<(Opening, Changes), Status> {
        let (Watch { db, lister, .. }, project) = (&*self.watch, &self.filter.project);
        let ends_with_bookmark = match (self.asked.sends_initial_events, self.asked.since) {
            (Some(true), _) => self.asked.takes_bookmarks,
            (None, None) => false,
            (_, Some(since)) => {
                return Ok((Opening::default(), watcher.read_stored(since.cursor(db, project).await?).await?));
            }
            (Some(false), None) => return Ok((Opening::default(), Changes::none_through(db.head(project).await?))),
        };
        let permit = Some(self.watch.lists.acquire(self.grant.account())?);
        // With no bookmark, a client goes on from the last object that it got. So the last one has the list's own version.
        let mut held = None;
        let encode = |stored: Stored, _| match stored {
            _ if !self.asked.choice.has(&stored) => Ok(None),
            _ if ends_with_bookmark => self.event(Type::Added, &stored, Version::of_object(stored.revision)).map(Some),
            _ => held
                .replace(stored)
                .map(|it| self.event(Type::Added, &it, Version::unfinished(it.revision)))
                .transpose(),
        };
        let (list, at) = lister.list(&self.filter, encode).await?;
        let last = match held {
            Some(last) => self.event(Type::Added, &last, at.into())?,
            None if ends_with_bookmark => self.form.bookmark(at.into(), true),
            None => Bytes::new(),
        };
        Ok((Opening { list: Some(list), permit, last }, Changes::none_through(at)))
    }

    fn events(self: Arc<Self>, watcher: Watcher, opening: Opening, step: Changes) -> Replies<ExchangeResponse> {
        Box::pin(try_stream! {
            let Opening { mut list, permit, last } = opening;
            while let Some(events) = list.as_mut().map_or(Ok(None), List::next_some)? {
                yield part(events.concat());
            }
            drop((list, permit));
            // A step that has changes ends past them.
            if step.entries.is_empty() {
                yield up_to(step.through, last);
            } else if let Some(since) = self.asked.since {
                yield ExchangeResponse { resume: since.to_string(), ..part(last) };
            }
            let encode = |entry: &Entry, filter: &Filter| {
                let seen = entry.seen_by(filter).filter(|(_, stored)| self.asked.choice.has(stored));
                seen.map(|(r#type, stored)| self.event(r#type, &stored, entry.cursor.into())).transpose()
            };
            for await news in watcher.news(step, encode) {
                yield match news? {
                    News::Events(events, at) => up_to(at, events.concat()),
                    News::Bookmark(at) if self.asked.takes_bookmarks => up_to(at, self.form.bookmark(at.into(), false)),
                    News::Bookmark(at) => up_to(at, ""),
                };
            }
        })
    }

    /// It outlasts its lesser token, since `kubectl get -w` would not begin again.
    async fn watch(self) -> Result<Body, Status> {
        let permit = self.watch.limit.acquire(self.grant.account())?;
        let watcher = self.watch.watcher(&self.filter).await?;
        let (opening, step) = match self.open(&watcher).await {
            Ok(opened) => opened,
            // Kubernetes tells a watcher to list again by an event, and not by the status of its reply.
            Err(status) if http_status(&status) == 410 => return Ok(stream::iter([Ok(error_event(&status))]).boxed()),
            Err(status) => return Err(status),
        };
        let this = Arc::new(self);
        let mut events = this.clone().events(watcher, opening, step);
        Ok(Box::pin(stream! {
            let _held = (permit, Counted::on(&this.watch.watchers));
            let mut end = std::pin::pin!(this.watch.end_of(&this.grant, &this.filter));
            let mut timeout = std::pin::pin!(OptionFuture::from(this.asked.timeout.map(tokio::time::sleep)));
            let mut can_end = false;
            let why = loop {
                let next = tokio::select! {
                    biased;
                    why = &mut end => Err(why),
                    Some(()) = &mut timeout, if can_end && this.asked.timeout.is_some() => return,
                    Some(next) = events.next() => next,
                };
                match next {
                    Ok(message) => {
                        can_end = !message.resume.is_empty();
                        yield Ok(message);
                    }
                    Err(why) => break why,
                }
            };
            yield match http_status(&why) {
                401 | 403 | 410 => Ok(error_event(&why)),
                _ => Err(why),
            };
        }))
    }
}
