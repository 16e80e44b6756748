//! The values that steps hand on.

use std::collections::BTreeMap;

use outrigger_db::{Db, Result};
use outrigger_model::{
    artifacts::MAX_OUTPUT_BYTES,
    kinds::{MAX_ITEMS, OutputName, StepStatus},
    nearest,
};
use serde_json::value::RawValue;

/// A string stands for itself. Anything else stays the JSON that it was written as, so that no number is rounded.
fn text(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
}

/// A handler may return anything, and only an object has outputs.
pub fn values_of(json: &[u8]) -> BTreeMap<String, String> {
    let values: BTreeMap<String, &RawValue> = serde_json::from_slice(json).unwrap_or_default();
    values.into_iter().map(|(name, value)| (name, text(value))).collect()
}

/// The items of a `forEach`.
pub fn items(list: &str) -> Result<Vec<String>, String> {
    let items: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| r#"is not a JSON list, such as ["a", "b"]"#)?;
    if items.len() > MAX_ITEMS {
        return Err(format!("has {} items, which is more than the limit of {MAX_ITEMS}", items.len()));
    }
    Ok(items.into_iter().map(text).collect())
}

/// One output of a step that has ended, or why there is none. A step with several runs gives a JSON list of theirs.
pub async fn find(
    db: &Db,
    run: i64,
    source: &StepStatus,
    is_many: bool,
    name: OutputName<'_>,
) -> Result<Result<String, String>> {
    let OutputName { step, name } = name;
    let missing = |why: String| Ok(Err(format!("the output {step}.{name} is missing: {why}")));
    let (mut found, mut bytes) = (Vec::<(String, String)>::new(), 0);
    loop {
        let page = db.step_results(run, Some(step), found.last().map(|(part, _)| (step, part.as_str()))).await?;
        if page.is_empty() {
            break;
        }
        for result in page {
            let mut values = values_of(&result.outputs);
            let Some(value) = values.remove(name) else {
                let part = if is_many { format!("[{}]", result.part) } else { String::new() };
                let hint =
                    nearest(name, values.keys().map(String::as_str)).map(|near| format!("; it wrote {near:.64}"));
                return missing(format!("step {step}{part} did not write it{}", hint.unwrap_or_default()));
            };
            if !is_many {
                return Ok(Ok(value));
            }
            bytes += value.len();
            if bytes > MAX_OUTPUT_BYTES {
                return Ok(Err(format!("the values of {step}.{name} together are more than the limit of 1 MiB")));
            }
            found.push((result.part, value));
        }
    }
    if source.items.map_or(found.is_empty(), |items| items.total as usize != found.len()) {
        return missing(format!("step {step} did not run{}", if found.is_empty() { "" } else { " for every item" }));
    }
    if source.items.is_some() {
        found.sort_by_key(|(part, _)| part.parse::<usize>().ok());
    }
    Ok(Ok(serde_json::Value::from_iter(found.into_iter().map(|(_, value)| value)).to_string()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_item_is_the_text_that_was_written() {
        let items = super::items(r#"["a\nb", 1.10, 12345678901234567890123, {"k": "$(id)"}, null]"#).unwrap();
        assert_eq!(items, ["a\nb", "1.10", "12345678901234567890123", r#"{"k": "$(id)"}"#, "null"]);
        assert!(super::items("a b").is_err());
    }
}
