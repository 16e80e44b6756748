//! What a real kube-apiserver cannot show. The e2e tests compare the rest with one.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::*;

const CREATED: &str = "2030-01-01T00:00:00Z";

fn now() -> Timestamp {
    "2030-01-01T00:05:03Z".parse().unwrap()
}

fn built_in(name: &str) -> Table {
    let (resource, group) = name.split_once('.').unwrap();
    Table::of(MirroredKind::new(resource, group).unwrap(), &[])
}

fn custom(columns: &[(&str, &str)]) -> Table {
    let columns = columns.iter().map(|(r#type, path)| json!({"name": "It", "type": r#type, "jsonPath": path}));
    let columns: Vec<PrinterColumn> = serde_json::from_value(columns.collect()).unwrap();
    Table::of(MirroredKind::new("widgets", "a.dev").unwrap(), &columns)
}

#[test]
fn a_stub_shows_its_age_and_nothing_else() {
    let stub = json!({"metadata": {"creationTimestamp": CREATED}, "status": {"stub": true, "reason": "too large"}});
    assert_eq!(built_in("statefulsets.apps").cells(&stub, now()), [UNKNOWN, "5m3s", UNKNOWN, UNKNOWN]);
    let table = custom(&[("string", ".status.reason"), ("date", ".metadata.creationTimestamp")]);
    assert_eq!(table.cells(&stub, now()), [UNKNOWN, "5m3s"]);
}

#[test]
fn a_path_that_could_be_costly_or_cannot_be_read_gives_null() {
    let long_key = "k".repeat(600);
    let deep = (0..40).fold(json!(1), |inner, _| json!({"d": inner}));
    let mut object = json!({"a": [{"b": [{"c": 1}], "c": 1}], "d": deep});
    object[&long_key] = json!(1);
    let cell = |path: &str| custom(&[("string", path)]).cells(&object, now()).remove(0);
    assert_eq!(cell(".a[?(@.b[0].c == @.c)].c"), "1");
    for path in [
        "",
        "..c",
        ".a[0,0].c",
        ".a[?(@.b[?(@.c)])].c",
        ".a[?(@.b[*])].c",
        ".a[?(@.c == $.a[0].c)].c",
        ".a[?(length(@.b) == 1)].c",
        ".a[?(@.c = 1)].c",
        ".a[99999999999999999999]",
        ".a[",
        &format!(".{long_key}"),
        &".d".repeat(40),
    ] {
        assert_eq!(cell(path), Value::Null, "{path}");
    }
}

#[test]
fn a_custom_row_is_bounded() {
    let cells = custom(&[("string", ".a"); 100]).cells(&json!({"a": "é".repeat(5000)}), now());
    assert_eq!(cells, vec![json!("é".repeat(4096) + "…"); MAX_CUSTOM_COLUMNS]);
}

#[test]
fn huge_counts_do_not_overflow() {
    let container = json!({"restartCount": i64::MAX});
    let pod = json!({"status": {"containerStatuses": [container, container]}});
    assert_eq!(built_in("pods.core").cells(&pod, now())[2], i64::MAX.to_string());
}

/// JSON with the keys that cells read. Each level has all its keys, so that a random value reaches the deepest cells.
fn objects() -> impl Strategy<Value = Value> {
    let leaf = select(vec![
        json!(null),
        json!(true),
        json!(i64::MAX),
        json!(i64::MIN),
        json!(1e300),
        json!(""),
        json!("é:"),
        json!("Always"),
        json!("LoadBalancer"),
        json!("-009999-01-03T00:00:00Z"),
        json!("9999-12-30T00:00:00Z"),
        json!(CREATED),
    ]);
    let fields = |keys: &'static str, inner: BoxedStrategy<Value>| {
        let keys: Vec<_> = keys.split_whitespace().collect();
        vec(inner, keys.len()).prop_map(move |values| keys.iter().copied().zip(values).collect::<Value>()).boxed()
    };
    let level = |keys: &'static str, inner: BoxedStrategy<Value>| {
        let object = fields(keys, inner);
        prop_oneof![leaf.clone(), object.clone(), vec(object, 0..3).prop_map(Value::Array)].boxed()
    };
    let fourth = level("terminated waiting finishedAt target", leaf.clone().boxed());
    let third = level("name restartPolicy restartCount started state lastState resource ip port host", fourth);
    let second = level(
        "creationTimestamp startTime completionTime type initContainers initContainerStatuses containerStatuses
         metrics rules addresses ports",
        third,
    );
    prop_oneof![1 => leaf.clone(), 9 => fields("metadata spec status subsets endpoints", second)]
}

fn paths() -> impl Strategy<Value = String> {
    let parts: Vec<_> = r#".spec .status .* . [ ] [*] [-1] [::-1] [?( )] @ == ! ' " \ é 1 $"#.split(' ').collect();
    vec(select(parts), 0..8).prop_map(|parts| parts.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_json_and_path_give_a_cell_for_each_column(object in objects(), path in paths()) {
        let types = ["string", "integer", "number", "boolean", "date", "other"];
        let by_path = custom(&types.map(|it| (it, path.as_str())));
        for table in BUILT_IN.iter().map(|(name, _)| built_in(name)).chain([by_path]) {
            for now in [Timestamp::MIN, now(), Timestamp::MAX] {
                prop_assert_eq!(table.cells(&object, now).len(), table.columns().len());
            }
        }
    }
}
