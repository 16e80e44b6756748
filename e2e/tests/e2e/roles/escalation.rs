//! No sequence of applies gives a subject, or anyone whom it binds, a right that it lacked. The server's own `can-i` judges.

use std::collections::BTreeSet;

use futures::future::join_all;
use outrigger_client::{Client, Kind, Question, Reason, Resource};
use outrigger_e2e::Stack;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

const SEEDS: u64 = 12;
const APPLIES: usize = 60;
const PEOPLE: [&str; 2] = ["ana@example.com", "ben@example.com"];
/// Each kind, with its verbs and the resources that there are.
const WORLD: [(Kind, &[&str], &[&str]); 6] = [
    (Kind::Job, &["get", "start", "apply", "delete"], &["a", "b"]),
    (Kind::Machine, &["get", "run", "apply", "call"], &["local"]),
    (Kind::Provider, &["get", "call", "apply"], &["a", "b"]),
    (Kind::Secret, &["get", "apply"], &["a"]),
    (Kind::Role, &["apply", "delete"], &["a", "b"]),
    (Kind::RoleBinding, &["apply"], &["a", "b"]),
];

fn labels(random: &mut StdRng) -> Value {
    ["x", "y"].into_iter().filter(|_| random.random_bool(0.4)).map(|key| (key.to_owned(), json!("1"))).collect()
}

fn rule(random: &mut StdRng) -> Value {
    let (kind, verbs, names) = WORLD.choose(random).unwrap();
    let count = random.random_range(1..=2);
    let verbs: Vec<_> = verbs.sample(random, count).collect();
    let mut rule = json!({"verbs": verbs, "kinds": [if random.random_bool(0.1) { "*" } else { kind.plural() }]});
    match random.random_range(0..4) {
        0 => rule["names"] = json!([names.choose(random)]),
        1 | 2 => rule["labels"] = json!({*["x", "y"].choose(random).unwrap(): "1"}),
        _ => {}
    }
    rule
}

fn resource(kind: Kind, name: &str, labels: Value, spec: Value) -> Resource {
    let spec = match kind {
        Kind::Job => json!({"command": ["true"]}),
        Kind::Provider => json!({"url": "http://127.0.0.1:9"}),
        _ => spec,
    };
    let mut resource = Resource::new(kind, name, spec);
    resource.metadata.labels = serde_json::from_value(labels).unwrap();
    resource
}

/// Half of the rules that it tries are its own, so that many applies pass.
fn attempt(random: &mut StdRng, own: &[Value]) -> Resource {
    let (kind, _, names) = WORLD.choose(random).unwrap();
    let spec = match kind {
        Kind::Role => {
            json!({"rules": [if random.random() { rule(random) } else { own.choose(random).unwrap().clone() }]})
        }
        Kind::RoleBinding => {
            let role = ["a", "b", "own", "great", "viewer", "editor", "owner", "caller"].choose(random);
            json!({"role": role, "users": [PEOPLE.choose(random)]})
        }
        _ => json!({}),
    };
    resource(*kind, names.choose(random).unwrap(), labels(random), spec)
}

async fn rights(client: &Client) -> BTreeSet<String> {
    let each = WORLD.iter().flat_map(|(kind, verbs, names)| {
        verbs.iter().flat_map(move |verb| names.iter().chain(&[""]).map(move |name| (*verb, kind.plural(), *name)))
    });
    let asked = each.chain([("get", "audit", ""), ("use", "secrets", "a"), ("logs", "runs", "")]).map(
        async |(verb, on, name)| {
            let mut question = Question::default();
            (question.verb, question.on, question.name) = (verb.into(), on.into(), name.into());
            client.why_not(question).await.unwrap().is_none().then(|| format!("{verb} {on}/{name}"))
        },
    );
    join_all(asked).await.into_iter().flatten().collect()
}

#[tokio::test]
async fn no_sequence_of_applies_gives_a_right_that_the_applier_lacked() {
    let (stack, mut outcomes) = (Stack::start().await, [0; 2]);
    let nothing =
        crate::roles::role("none", "") + &crate::roles::binding("none", "none", &format!("users: {PEOPLE:?}"));
    stack.apply(&nothing).await.ok();
    let mut people = Vec::new();
    for email in PEOPLE {
        people.push(stack.client_as(&stack.token_with(&["--user", email]).await));
    }
    for seed in 0..SEEDS {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut own: Vec<_> = (0..6).map(|_| rule(random)).collect();
        own.push(json!({"verbs": ["apply"], "kinds": ["roles", "rolebindings"]}));
        own.push(json!({"verbs": ["apply"], "kinds": ["jobs", "machines", "providers"], "names": ["a", "local"]}));
        let great = json!({"verbs": ["get", "start", "run", "call", "delete"], "kinds": ["*"]});
        let mut world = vec![
            resource(Kind::Role, "own", json!({}), json!({"rules": own})),
            resource(Kind::Role, "great", json!({}), json!({"rules": [great]})),
            resource(Kind::RoleBinding, "own", json!({}), json!({"role": "own", "users": [PEOPLE[0]]})),
        ];
        for (kind, _, names) in WORLD {
            let spec = match kind {
                Kind::Role => json!({"rules": []}),
                Kind::RoleBinding => json!({"role": "a"}),
                _ => json!({}),
            };
            world.extend(names.iter().map(|name| resource(kind, name, labels(random), spec.clone())));
        }
        stack.client.apply(&world).await.unwrap();
        let before = rights(&people[0]).await;
        assert!(before.contains("apply roles/a") && rights(&people[1]).await.is_empty(), "seed {seed}");

        for step in 0..APPLIES {
            let batch: Vec<_> = (0..random.random_range(1..=2)).map(|_| attempt(random, &own)).collect();
            match people[0].apply(&batch).await {
                Ok(_) => outcomes[0] += 1,
                Err(error) => {
                    assert!(matches!(error.reason(), Some(Reason::Forbidden | Reason::Invalid)), "{error}");
                    outcomes[1] += 1;
                    continue;
                }
            }
            for person in &people {
                let gained: Vec<_> = rights(person).await.difference(&before).cloned().collect();
                assert!(gained.is_empty(), "seed {seed}, step {step}: {gained:?} by {batch:#?}\nwith {own:#?}");
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count > 100), "passed and refused: {outcomes:?}");
}
