//! A set's order, which shows wherever one is walked.

use std::cmp::Ordering;

use crate::{Error, Result, Type, Value};

/// Sets of anything but strings, numbers and bools are in the order of this text.
fn sort_key(value: &Value) -> Result<String> {
    let each = |items: &mut dyn Iterator<Item = &Value>| {
        items.map(|item| Ok(sort_key(item)? + ";")).collect::<Result<String>>()
    };
    Ok(match value {
        Value::Null(_) => "~".into(),
        Value::Bool(holds) => if *holds { "T" } else { "F" }.into(),
        Value::Number(number) if number.whole().is_ok_and(|whole| whole.unsigned_abs() < 10_000_000_000) => {
            number.to_string()
        }
        Value::String(text) if text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t')) => {
            serde_json::Value::from(&**text).to_string()
        }
        Value::Number(_) | Value::String(_) => {
            return Err(Error::unsupported("order for a set of objects or lists with fractions or special letters"));
        }
        Value::Tuple(items) => format!("<{}>", each(&mut items.iter())?),
        Value::Object(fields) => format!("<{}>", each(&mut fields.values())?),
        Value::List(_, items) | Value::Set(_, items) => format!("[{}]", each(&mut items.iter())?),
        Value::Map(_, fields) => {
            let field = |(name, field)| Ok(format!("{}:{};", sort_key(&Value::string(name))?, sort_key(field)?));
            format!("{{{}}}", fields.iter().map(field).collect::<Result<String>>()?)
        }
    })
}

impl Value {
    /// The items have this type already.
    pub(crate) fn set(item: Type, items: Vec<Self>) -> Result<Self> {
        if items.iter().any(|item| matches!(item, Self::Number(zero) if zero.is_zero() && zero.has_minus())) {
            return Err(Error::unsupported("-0 in a set"));
        }
        let needs_keys = !item.is_primitive() && items.len() > 1;
        let keyed = items.into_iter().map(|item| Ok((if needs_keys { sort_key(&item)? } else { String::new() }, item)));
        let mut keyed = keyed.collect::<Result<Vec<_>>>()?;
        keyed.sort_by(|(own_key, own), (other_key, other)| match (own, other) {
            (Self::Null(_), _) | (_, Self::Null(_)) => own.is_null().cmp(&other.is_null()),
            (Self::String(own), Self::String(other)) => own.cmp(other),
            (Self::Number(own), Self::Number(other)) if own.equals(other) => Ordering::Equal,
            (Self::Number(own), Self::Number(other)) => own.compare(other),
            (Self::Bool(own), Self::Bool(other)) => own.cmp(other),
            _ => own_key.cmp(other_key),
        });
        keyed.dedup_by(|(_, later), (_, earlier)| later.equals(earlier));
        Ok(Self::Set(item, keyed.into_iter().map(|(_, item)| item).collect()))
    }
}
