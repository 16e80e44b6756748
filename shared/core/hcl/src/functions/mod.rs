//! The common functions of OpenTofu's language.

mod collections;
mod files;
mod format;
mod text;

use std::{cmp::Ordering, ops::RangeInclusive};

use data_encoding::{BASE64, HEXLOWER};

use crate::{Error, Number, Result, Scope, Type, Value};

const MANY: usize = usize::MAX;

type Function = fn(&[Value]) -> Result<Value>;

fn extreme(arguments: &[Value], wanted: Ordering) -> Result<Value> {
    let numbers = arguments.iter().map(Value::number).collect::<Result<Vec<_>>>()?;
    let best = numbers.into_iter().reduce(|best, next| if next.compare(&best) == wanted { next } else { best });
    Ok(best.map_or(Value::NULL, Value::Number))
}

fn of_number(argument: &Value, change: fn(&Number) -> Number) -> Result<Value> {
    Ok(Value::Number(change(&argument.number()?)))
}

fn of_texts(arguments: &[Value], change: for<'a> fn(&'a str, &str) -> &'a str) -> Result<Value> {
    Ok(Value::string(change(&arguments[0].text()?, &arguments[1].text()?)))
}

/// How many arguments it takes, and the function.
fn find(name: &str) -> Option<(RangeInclusive<usize>, Function)> {
    Some(match name {
        "abs" => (1..=1, |a| of_number(&a[0], Number::abs)),
        "base64decode" => (1..=1, text::base64decode),
        "base64encode" => (1..=1, |a| Ok(Value::string(BASE64.encode(a[0].text()?.as_bytes())))),
        "basename" => (1..=1, |a| Ok(Value::string(files::basename(&a[0].text()?)))),
        "ceil" => (1..=1, |a| of_number(&a[0], Number::ceil)),
        "chomp" => (1..=1, |a| Ok(Value::string(a[0].text()?.trim_end_matches(['\r', '\n'])))),
        "coalesce" => (1..=MANY, collections::coalesce),
        "compact" => (1..=1, collections::compact),
        "concat" => (1..=MANY, collections::concat),
        "contains" => (2..=2, collections::contains),
        "dirname" => (1..=1, |a| Ok(Value::string(files::dirname(&a[0].text()?)))),
        "distinct" => (1..=1, collections::distinct),
        "element" => (2..=2, collections::element),
        "endswith" => (2..=2, |a| Ok(Value::Bool(a[0].text()?.ends_with(&*a[1].text()?)))),
        "file" => (1..=1, |a| files::read(&a[0]).map(Value::string)),
        "fileexists" => (1..=1, files::exists),
        "flatten" => (1..=1, collections::flatten),
        "floor" => (1..=1, |a| of_number(&a[0], Number::floor)),
        "format" => (1..=MANY, format::format),
        "indent" => (2..=2, text::indent),
        "join" => (2..=MANY, text::join),
        "jsondecode" => (1..=1, |a| Value::from_json(&a[0].text()?)),
        "jsonencode" => (1..=1, |a| Ok(Value::string(a[0].to_json()))),
        "keys" => (1..=1, collections::keys),
        "length" => (1..=1, collections::length),
        "lookup" => (2..=3, collections::lookup),
        "lower" => (1..=1, text::lower),
        "max" => (1..=MANY, |a| extreme(a, Ordering::Greater)),
        "merge" => (0..=MANY, collections::merge),
        "min" => (1..=MANY, |a| extreme(a, Ordering::Less)),
        "range" => (1..=3, collections::range),
        "replace" => (3..=3, text::replace),
        "reverse" => (1..=1, collections::reverse),
        "sensitive" => (1..=1, |a| Ok(a[0].clone())),
        "sha256" => (1..=1, |a| {
            Ok(Value::string(
                HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, a[0].text()?.as_bytes()).as_ref()),
            ))
        }),
        "sort" => (1..=1, text::sort),
        "split" => (2..=2, text::split),
        "startswith" => (2..=2, |a| Ok(Value::Bool(a[0].text()?.starts_with(&*a[1].text()?)))),
        "substr" => (3..=3, text::substr),
        "templatefile" => (2..=2, files::template),
        "tobool" => (1..=1, |a| a[0].convert(&Type::Bool)),
        "tolist" => (1..=1, |a| a[0].convert(&Type::list(Type::Any))),
        "tomap" => (1..=1, |a| a[0].convert(&Type::Map(Type::Any.into()))),
        "tonumber" => (1..=1, |a| a[0].convert(&Type::Number)),
        "toset" => (1..=1, |a| a[0].convert(&Type::Set(Type::Any.into()))),
        "tostring" => (1..=1, |a| a[0].convert(&Type::String)),
        "trim" => (2..=2, |a| of_texts(a, |text, cut| text.trim_matches(|letter| cut.contains(letter)))),
        "trimprefix" => (2..=2, |a| of_texts(a, |text, prefix| text.strip_prefix(prefix).unwrap_or(text))),
        "trimspace" => (1..=1, |a| Ok(Value::string(a[0].text()?.trim()))),
        "trimsuffix" => (2..=2, |a| of_texts(a, |text, suffix| text.strip_suffix(suffix).unwrap_or(text))),
        "upper" => (1..=1, text::upper),
        "values" => (1..=1, collections::values),
        "zipmap" => (2..=2, collections::zipmap),
        _ => return None,
    })
}

pub fn is_function(name: &str) -> bool {
    find(name).is_some()
}

pub fn call(name: &str, arguments: &[Value], scope: &Scope<'_>) -> Result<Value> {
    let (counts, function) = find(name).ok_or_else(|| Error::unsupported(format_args!("function {name}")))?;
    if name == "templatefile" && scope.is_in_file {
        return Err(Error::unsupported("templatefile within a template file"));
    }
    if !counts.contains(&arguments.len()) {
        return Err(Error::invalid(format!("{name} does not take {} arguments", arguments.len())));
    }
    function(arguments).map_err(|error| Error { message: format!("{name}: {}", error.message), ..error })
}
