//! What control says of each caller: for every write, each second for reads, and for as long as a request lasts.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_client::Client;
use outrigger_proto::v1::{AdmitCallerRequest, AdmitCallerResponse as Verdict, Signed};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// While control is away, reads go by its last answer for as long as a lesser token lasts.
const TRUST_FOR: Duration = Duration::from_secs(15 * 60);
const LONGEST_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Known {
    asked_at: Option<Instant>,
    answer: Option<(Verdict, Instant)>,
}

type Shared = Arc<tokio::sync::Mutex<Known>>;

pub struct Callers {
    control: Client,
    /// By the lesser token, and whether it is for requests that have begun.
    known: Mutex<HashMap<(String, bool), Shared>>,
}

fn refusal(why: String) -> Verdict {
    Verdict { refusal: why, refusal_status: 503, ..Verdict::default() }
}

impl Callers {
    pub fn new(control: &Client) -> Self {
        Self { control: control.clone(), known: Mutex::default() }
    }

    async fn ask(&self, caller: &Signed, audit: String, has_begun: bool) -> Result<Verdict, String> {
        let request = AdmitCallerRequest { caller: Some(caller.clone()), audit, has_begun };
        let patience = crate::timeouts(&self.control).get().min(LONGEST_PATIENCE);
        let answer = timeout(patience, self.control.admit_caller(request)).await;
        answer.map_err(|_| "control did not answer in time".to_owned())?.map_err(|error| error.to_string())
    }

    /// For a request that must be in the audit log before the cluster sees it.
    pub async fn record(&self, caller: &Signed, what: String) -> Verdict {
        let answer = self.ask(caller, what, false).await;
        answer.unwrap_or_else(|why| refusal(format!("the request was not sent, since it cannot be audited now: {why}")))
    }

    pub async fn lately(&self, token: &str, caller: &Signed, has_begun: bool) -> Verdict {
        let shared = {
            let mut all = self.known.lock();
            if all.len() == all.capacity() {
                let is_old = |known: &Known| known.asked_at.is_none_or(|at| at.elapsed() > TRUST_FOR);
                all.retain(|_, known| Arc::strong_count(known) > 1 || !known.try_lock().is_ok_and(|it| is_old(&it)));
            }
            all.entry((token.to_owned(), has_begun)).or_default().clone()
        };
        let (mut known, mut trouble) = (shared.lock().await, "control is unavailable".to_owned());
        if known.asked_at.is_none_or(|at| at.elapsed() >= FRESH_FOR) {
            match self.ask(caller, String::new(), has_begun).await {
                Ok(verdict) => known.answer = Some((verdict, Instant::now())),
                Err(why) => trouble = why,
            }
            known.asked_at = Some(Instant::now());
        }
        let answer = known.answer.clone().filter(|(_, at)| at.elapsed() < TRUST_FOR);
        answer.map_or_else(|| refusal(format!("the caller's rights cannot be checked now: {trouble}")), |(it, _)| it)
    }

    /// Waits until a caller no longer has all that its request was admitted with, and gives why.
    pub async fn withdrawn(&self, token: &str, caller: &Signed, holds: impl Fn(&Verdict) -> bool) -> String {
        let began = Instant::now();
        loop {
            sleep(FRESH_FOR).await;
            match self.lately(token, caller, true).await {
                verdict if verdict.refusal_status == 503 && began.elapsed() < TRUST_FOR => {}
                verdict if !verdict.refusal.is_empty() => return verdict.refusal,
                verdict if !holds(&verdict) => return "the caller has lost a Kubernetes group".into(),
                _ => {}
            }
        }
    }
}
