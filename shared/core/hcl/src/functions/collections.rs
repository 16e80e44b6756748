//! Functions of lists, sets and maps. Most keep a list a list and a tuple a tuple, since the two convert differently.

use std::cmp::Ordering;

use unicode_segmentation::UnicodeSegmentation;

use super::text::texts;
use crate::{Error, Number, Result, Type, Value, convert::unify, value::Fields};

const MAX_RANGE: usize = 1024;

fn items(value: &Value) -> Result<&[Value]> {
    value.items().ok_or_else(|| value.is_not("a list or a set"))
}

fn ordered(value: &Value) -> Result<&[Value]> {
    if matches!(value, Value::Set(..)) { Err(value.is_not("a list")) } else { items(value) }
}

fn fields(value: &Value) -> Result<&Fields> {
    value.fields().ok_or_else(|| value.is_not("a map"))
}

fn types(values: &[Value]) -> Vec<Type> {
    values.iter().map(Value::r#type).collect()
}

/// A list of the same type if `like` has one, and else a tuple.
fn sequence(like: &Value, items: impl Iterator<Item = Value>) -> Value {
    match like {
        Value::List(item, _) | Value::Set(item, _) | Value::Map(item, _) => Value::List(item.clone(), items.collect()),
        _ => Value::tuple(items),
    }
}

pub fn coalesce(a: &[Value]) -> Result<Value> {
    // A bare null among lists or maps converts none of them.
    let common = unify(&types(a)).or_else(|error| {
        let mut decided = types(a);
        decided.retain(|own| *own != Type::Any);
        if decided.iter().all(|own| *own == decided[0]) { Ok(Type::Any) } else { Err(error) }
    })?;
    for value in a {
        match value.convert(&common)? {
            Value::Null(_) => {}
            Value::String(text) if text.is_empty() => {}
            found => return Ok(found),
        }
    }
    Err(Error::invalid("all are null or empty"))
}

pub fn compact(a: &[Value]) -> Result<Value> {
    let list = a[0].convert(&Type::list(Type::String))?;
    Ok(Value::strings(items(&list)?.iter().filter_map(|item| item.text().ok()).filter(|text| !text.is_empty())))
}

pub fn concat(a: &[Value]) -> Result<Value> {
    let all = a.iter().map(ordered).collect::<Result<Vec<_>>>()?.concat();
    if a.iter().all(|list| matches!(list, Value::List(..))) {
        match unify(&types(a)) {
            Ok(common) => {
                let lists = a.iter().map(|list| list.convert(&common)).collect::<Result<Vec<_>>>()?;
                if lists.iter().any(|list| list.r#type() != common) {
                    return Err(Error::unsupported("type for these lists"));
                }
                return Ok(sequence(
                    &lists[0],
                    lists.iter().flat_map(|list| list.items().unwrap_or_default().to_vec()),
                ));
            }
            Err(error) if error.is_unsupported => return Err(error),
            Err(_) => {}
        }
    }
    Ok(Value::tuple(all))
}

pub fn contains(a: &[Value]) -> Result<Value> {
    if a[1].is_null() {
        return Err(Error::unsupported("search for null"));
    }
    Ok(Value::Bool(items(&a[0])?.iter().any(|item| item.equals(&a[1]))))
}

pub fn distinct(a: &[Value]) -> Result<Value> {
    let (list, mut kept) = (a[0].convert(&Type::list(Type::Any))?, Vec::<Value>::new());
    for item in items(&list)? {
        if !kept.iter().any(|known| known.equals(item)) {
            kept.push(item.clone());
        }
    }
    Ok(sequence(&list, kept.into_iter()))
}

pub fn element(a: &[Value]) -> Result<Value> {
    let (items, index) = (ordered(&a[0])?, a[1].number()?.whole()?);
    let index = index.checked_rem_euclid(items.len() as i64).ok_or_else(|| Error::invalid("the list is empty"))?;
    Ok(items[index as usize].clone())
}

pub fn flatten(a: &[Value]) -> Result<Value> {
    fn flat(value: &Value) -> Vec<Value> {
        value.items().map_or_else(|| vec![value.clone()], |items| items.iter().flat_map(flat).collect())
    }
    Ok(Value::tuple(items(&a[0])?.iter().flat_map(flat)))
}

pub fn keys(a: &[Value]) -> Result<Value> {
    let names = fields(&a[0])?.keys();
    Ok(if matches!(a[0], Value::Map(..)) { Value::strings(names) } else { Value::tuple(names.map(Value::string)) })
}

pub fn values(a: &[Value]) -> Result<Value> {
    Ok(sequence(&a[0], fields(&a[0])?.values().cloned()))
}

pub fn length(a: &[Value]) -> Result<Value> {
    match (&a[0], a[0].items(), a[0].fields()) {
        (Value::String(text), ..) => Ok(Value::count(text.graphemes(true).count())),
        (_, Some(items), _) => Ok(Value::count(items.len())),
        (.., Some(fields)) => Ok(Value::count(fields.len())),
        (other, ..) => Err(other.is_not("a string, a list or a map")),
    }
}

pub fn lookup(a: &[Value]) -> Result<Value> {
    let found = fields(&a[0])?.get(&*a[1].text()?).cloned();
    let default = match (&a[0], a.get(2)) {
        (Value::Map(item, _), Some(default)) => Some(default.convert(item)?),
        (_, default) => default.cloned(),
    };
    found.or(default).ok_or_else(|| Error::invalid("the map has no such key"))
}

pub fn merge(a: &[Value]) -> Result<Value> {
    let (types, mut merged) = (types(a), Fields::new());
    for (value, own) in a.iter().zip(&types) {
        match (value, own) {
            (Value::Null(_), Type::Any | Type::Map(_)) => {}
            (Value::Null(_), _) => return Err(Error::unsupported("rule for a null of this type")),
            _ => merged.extend(fields(value)?.clone()),
        }
    }
    Ok(match types.first() {
        Some(first @ Type::Map(item)) if types.iter().all(|own| own == first) => {
            Value::Map((**item).clone(), merged.into())
        }
        _ => Value::Object(merged.into()),
    })
}

pub fn range(a: &[Value]) -> Result<Value> {
    let mut given = a.iter().map(Value::number).collect::<Result<Vec<_>>>()?;
    if given.len() == 1 {
        given.insert(0, Number::count(0));
    }
    let (mut next, end) = (given[0].clone(), &given[1]);
    let step = given.get(2).cloned().unwrap_or_else(|| Number::count(if end.compare(&next).is_lt() { -1 } else { 1 }));
    let onward = if step.has_minus() { Ordering::Less } else { Ordering::Greater };
    if step.is_zero() {
        return Err(Error::unsupported("step of 0"));
    } else if end.compare(&next) == onward.reverse() {
        return Err(Error::invalid("the step leads away from the end"));
    }
    let mut numbers = Vec::new();
    while end.compare(&next) == onward && !end.equals(&next) {
        if numbers.len() == MAX_RANGE {
            return Err(Error::invalid("it gives more than 1024 numbers"));
        }
        numbers.push(Value::Number(next.clone()));
        next = next.plus(&step)?;
    }
    Ok(Value::List(Type::Number, numbers.into()))
}

pub fn reverse(a: &[Value]) -> Result<Value> {
    Ok(sequence(&a[0], items(&a[0])?.iter().rev().cloned()))
}

pub fn zipmap(a: &[Value]) -> Result<Value> {
    let (keys, values) = (texts(&a[0])?, ordered(&a[1])?);
    if keys.len() != values.len() {
        return Err(Error::invalid("the two lists differ in length"));
    }
    let mut fields = Fields::new();
    fields.extend(keys.iter().map(ToString::to_string).zip(values.iter().cloned()));
    Ok(match &a[1] {
        Value::List(item, _) => Value::Map(item.clone(), fields.into()),
        _ => Value::Object(fields.into()),
    })
}
