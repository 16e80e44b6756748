//! People: signing in and out, and what one may do.

use std::time::Duration;

use outrigger_proto::v1;

use crate::{Client, Person, Result, SignInCode, SignedOut, answer};

/// How often control is asked whether the person has signed in.
const POLL: Duration = Duration::from_secs(2);

/// Something that a client might do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Question {
    /// Such as `start`.
    pub verb: String,
    /// A kind, or something that is none, such as `audit`.
    pub on: String,
    /// Empty for all of them.
    pub name: String,
    /// For `run` and `ssh`: the user of the machine. Empty for all.
    pub user: String,
    /// With `namespace`, for a name that is in several places.
    pub cluster: String,
    /// See `cluster`.
    pub namespace: String,
}

impl Client {
    /// Gives why the client may not, or nothing if it may.
    pub async fn why_not(&self, question: Question) -> Result<Option<String>> {
        let Question { verb, on, name, user, cluster, namespace } = question;
        let request = v1::CanIRequest { project: self.project.clone(), verb, on, name, user, cluster, namespace };
        let verdict = answer(self.access().can_i(self.request(request))).await?;
        Ok((!verdict.allowed).then_some(verdict.reason))
    }

    /// Begins a sign-in, which a person finishes at the URL that this gives. The client needs no token.
    pub async fn begin_sign_in(&self) -> Result<SignInCode> {
        answer(self.access().begin_sign_in(v1::BeginSignInRequest { project: self.project.clone() })).await
    }

    /// Waits until the person has signed in, and gives their token.
    pub async fn finish_sign_in(&self, begun: &SignInCode) -> Result<String> {
        let until = tokio::time::Instant::now() + Duration::from_millis(begun.ttl_ms);
        loop {
            let request = v1::FinishSignInRequest { device_code: begun.device_code.clone() };
            match answer(self.access().finish_sign_in(request)).await {
                Ok(finished) if !finished.secret.is_empty() => return Ok(finished.secret),
                Err(error) if !error.is_transient() || tokio::time::Instant::now() > until => return Err(error),
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Those who have signed in lately, or whom a token acts as.
    pub async fn people(&self) -> Result<Vec<Person>> {
        outrigger_proto::all_pages(async |page_token| {
            let request = v1::ListPeopleRequest { project: self.project.clone(), page_token };
            answer(self.access().list_people(self.request(request)))
                .await
                .map(|page| (page.people, page.next_page_token))
        })
        .await
    }

    /// Ends a person's sign-ins and, unless `keep_tokens`, revokes the tokens that act as them. For an owner of the default project it
    /// covers every project, unless [`Client::in_project`] names one.
    pub async fn sign_out(&self, email: &str, keep_tokens: bool) -> Result<SignedOut> {
        let request = v1::SignOutRequest { project: self.project.clone(), email: email.to_owned(), keep_tokens };
        answer(self.access().sign_out(self.request(request))).await
    }
}
