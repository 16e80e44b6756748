//! What is wrong with a resource, and where.

/// A fault in one field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Invalid {
    /// A path such as `spec.command[0]`.
    pub field: String,
    pub message: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }

    /// For `map_err`: puts a message at a field.
    pub fn at(field: &str) -> impl Fn(String) -> Self + '_ {
        move |message| Self::new(field, message)
    }
}

impl From<Invalid> for tonic::Status {
    fn from(invalid: Invalid) -> Self {
        let [field, why] = [&invalid.field, &invalid.message].map(|text| text.chars().take(300).collect::<String>());
        outrigger_proto::Reason::Invalid.with_fields(format!("{field}: {why}"), [(field, why)])
    }
}

/// The known name that `given` is most likely a slip for.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let close = known.into_iter().filter_map(|name| {
        let lower = name.to_lowercase();
        let edits = strsim::osa_distance(&given, &lower);
        let shares_a_stem =
            given.len().min(lower.len()) >= 3 && (given.starts_with(&lower) || lower.starts_with(&given));
        (edits <= given.chars().count().max(lower.len()).div_ceil(3) || shares_a_stem).then_some((edits, name))
    });
    close.min().map(|(_, name)| name)
}

/// Says that `given` is no known `what`, and what was probably meant.
pub fn unknown_name(what: &str, given: &str, known: &[&str]) -> String {
    let given: String = given.chars().take(64).collect();
    match nearest(&given, known.iter().copied()) {
        Some(name) => format!("unknown {what} {given:?}; did you mean {name:?}?"),
        None if known.is_empty() => format!("unknown {what} {given:?}; none is allowed here"),
        None => format!("unknown {what} {given:?}; expected one of {}", known.join(", ")),
    }
}
