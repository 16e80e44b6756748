//! People, and what the caller may do.

use outrigger_model::views::{Items, Person, SignedOut, Verdict};
use outrigger_proto::v1::{CanIRequest, ListPeopleRequest, SignOutRequest};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    call::Call,
    input::{Json, NoQuery},
    problem::Result,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    verb: String,
    /// The plural of a kind, or something that is no kind, such as `tokens` or `audit`.
    on: String,
    /// Without one, the question is of them all.
    #[serde(default)]
    name: String,
    /// For `run` and `ssh`: the user of the machine.
    #[serde(default)]
    user: String,
}

pub async fn can_i(call: Call, Question { verb, on, name, user }: Question, _: ()) -> Result<Json<Verdict>> {
    let request = CanIRequest { project: call.project.clone(), verb, on, name, user, ..CanIRequest::default() };
    let answer = call.access().can_i(request).await?.into_inner();
    Ok(Json(Verdict { allowed: answer.allowed, reason: answer.reason }))
}

pub async fn list(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Person>>> {
    let people = outrigger_proto::all_pages(|page_token| {
        let (mut access, request) = (call.access(), ListPeopleRequest { project: call.project.clone(), page_token });
        async move {
            access
                .list_people(request)
                .await
                .map(|page| page.into_inner())
                .map(|page| (page.people, page.next_page_token))
        }
    });
    Ok(Json(people.await?.into_iter().collect()))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SignOut {
    /// Leaves the tokens that act as the person working.
    keep_tokens: bool,
}

pub async fn sign_out(call: Call, _: NoQuery, Json(SignOut { keep_tokens }): Json<SignOut>) -> Result<Json<SignedOut>> {
    let request = SignOutRequest { project: call.project.clone(), email: call.name.clone(), keep_tokens };
    Ok(Json(call.access().sign_out(request).await?.into_inner().into()))
}
