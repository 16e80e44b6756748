//! Converting a value to a type, and finding the one type that several can take.

use std::mem::discriminant;

use crate::{Error, Result, Type, Value, value::Fields};

fn mismatch() -> Error {
    Error::invalid("these have no type in common")
}

/// OpenTofu's rules for this are too subtle to follow for sure.
fn untyped() -> Error {
    Error::unsupported("type for a bare null or an empty collection among lists or maps")
}

/// Whether some value of one type can take another.
pub fn may_convert(from: &Type, to: &Type) -> bool {
    match (from, to) {
        (Type::Any, _) | (_, Type::Any) => true,
        _ if from.is_primitive() && to.is_primitive() => from == to || [from, to].contains(&&Type::String),
        (Type::List(_) | Type::Set(_) | Type::Tuple(_), Type::List(item) | Type::Set(item))
        | (Type::Map(_) | Type::Object(_), Type::Map(item)) => from.parts().iter().all(|part| may_convert(part, item)),
        (Type::Map(item), Type::Object(fields)) => fields.values().all(|field| may_convert(item, field)),
        (Type::Tuple(from), Type::Tuple(to)) => {
            from.len() == to.len() && from.iter().zip(to).all(|(a, b)| may_convert(a, b))
        }
        (Type::Object(from), Type::Object(to)) => {
            to.iter().all(|(name, to)| from.get(name).is_some_and(|from| may_convert(from, to)))
        }
        _ => false,
    }
}

fn unify_parts(types: &[Type]) -> Result<Box<Type>> {
    unify(&types.iter().flat_map(Type::parts).collect::<Vec<_>>()).map(Box::new)
}

/// Part by part, for tuples of one length or objects with the same names.
fn unify_each(types: &[Type]) -> Result<Vec<Type>> {
    let parts: Vec<_> = types.iter().map(Type::parts).collect();
    (0..parts[0].len()).map(|index| unify(&parts.iter().map(|own| own[index].clone()).collect::<Vec<_>>())).collect()
}

/// For a set among tuples or lists: the first of them that all others can take.
fn prefer(types: &[Type]) -> Result<Type> {
    let mut candidates: Vec<_> = types.iter().filter(|own| !matches!(own, Type::Tuple(_))).collect();
    candidates.dedup();
    let items: Vec<_> = candidates.iter().flat_map(|own| own.parts()).collect();
    if items.iter().any(|item| *item != items[0]) || types.iter().any(Type::has_any) {
        return Err(Error::unsupported("type for sets and lists of different things"));
    }
    let chosen = candidates.iter().find(|own| matches!(own, Type::List(_))).unwrap_or(&candidates[0]);
    types.iter().all(|own| may_convert(own, chosen)).then(|| (*chosen).clone()).ok_or_else(mismatch)
}

pub fn unify(types: &[Type]) -> Result<Type> {
    let Some(first) = types.first() else { return Err(mismatch()) };
    if types.iter().all(|own| own == first) {
        return Ok(first.clone());
    }
    let decided: Vec<_> = types.iter().filter(|own| **own != Type::Any).collect();
    if decided.iter().all(|own| own.is_primitive()) {
        return match decided.iter().all(|own| *own == decided[0]) {
            true => Ok(decided[0].clone()),
            false if decided.contains(&&Type::String) => Ok(Type::String),
            false if decided.len() < types.len() => Err(untyped()),
            false => Err(mismatch()),
        };
    }
    if decided.len() < types.len() {
        return Err(untyped());
    }
    let all = |holds: fn(&Type) -> bool| types.iter().all(holds);
    let has_one_shape = types.iter().all(|own| match (own, first) {
        (Type::Object(own), Type::Object(first)) => own.keys().eq(first.keys()),
        _ => discriminant(own) == discriminant(first) && own.parts().len() == first.parts().len(),
    });
    let unified = match first {
        Type::Tuple(_) if has_one_shape => Type::Tuple(unify_each(types)?),
        Type::Object(fields) if has_one_shape => Type::Object(fields.keys().cloned().zip(unify_each(types)?).collect()),
        Type::Set(_) if has_one_shape => Type::Set(unify_parts(types)?),
        _ if all(|own| matches!(own, Type::List(_) | Type::Tuple(_))) => Type::List(unify_mixed(types)?),
        _ if all(|own| matches!(own, Type::Map(_) | Type::Object(_))) => Type::Map(unify_mixed(types)?),
        _ if all(|own| matches!(own, Type::List(_) | Type::Tuple(_) | Type::Set(_))) => prefer(types)?,
        _ => return Err(mismatch()),
    };
    types.iter().all(|own| may_convert(own, &unified)).then_some(unified).ok_or_else(mismatch)
}

/// The items of collections and of tuples or objects. Those of the latter must agree among themselves first.
fn unify_mixed(types: &[Type]) -> Result<Box<Type>> {
    let (literal, collections): (Vec<_>, Vec<_>) =
        types.iter().cloned().partition(|own| matches!(own, Type::Tuple(_) | Type::Object(_)));
    if collections.is_empty() || literal.iter().all(|own| own.parts().is_empty()) {
        return unify_parts(types);
    }
    let mixed = || unify_parts(&[collections, vec![Type::List(unify_parts(&literal)?)]].concat());
    mixed().map_err(|_| Error::unsupported("type for lists or maps of such different things"))
}

/// Converts the items of a collection, whose own type is `given` if it has one. Gives their type too.
fn convert_items(items: &[&Value], given: Option<&Type>, wanted: &Type) -> Result<(Type, Vec<Value>)> {
    if items.is_empty() {
        return match given {
            Some(given) if *wanted == Type::Any => Ok((given.clone(), Vec::new())),
            Some(given) if !may_convert(given, wanted) => Err(mismatch()),
            _ => Ok((wanted.clone(), Vec::new())),
        };
    }
    let converted = items.iter().map(|item| item.convert(wanted)).collect::<Result<Vec<_>>>()?;
    if !wanted.has_any() {
        return Ok((wanted.clone(), converted));
    }
    let common = unify(&converted.iter().map(Value::r#type).collect::<Vec<_>>())?;
    let converted = converted.iter().map(|item| item.convert(&common)).collect::<Result<Vec<_>>>()?;
    if converted.iter().any(|item| item.r#type() != common) { Err(untyped()) } else { Ok((common, converted)) }
}

impl Value {
    pub fn convert(&self, to: &Type) -> Result<Self> {
        let given = match self {
            Self::List(item, _) | Self::Set(item, _) | Self::Map(item, _) => Some(item),
            _ => None,
        };
        Ok(match (self, to, self.items(), self.fields()) {
            (_, Type::Any, ..) => self.clone(),
            (Self::Null(own), ..) if !may_convert(own, to) => return Err(mismatch()),
            (Self::Null(own), ..) if *own != Type::Any && own != to && to.has_any() => return Err(untyped()),
            (Self::Null(_), ..) => Self::Null(to.clone()),
            (_, Type::String, ..) => Self::String(self.text()?),
            (_, Type::Number, ..) => Self::Number(self.number()?),
            (_, Type::Bool, ..) => Self::Bool(self.holds()?),
            (_, Type::List(wanted) | Type::Set(wanted), Some(items), _) => {
                let (item, items) = convert_items(&items.iter().collect::<Vec<_>>(), given, wanted)?;
                if matches!(to, Type::Set(_)) { Self::set(item, items)? } else { Self::List(item, items.into()) }
            }
            (_, Type::Map(wanted), _, Some(fields)) => {
                let (item, items) = convert_items(&fields.values().collect::<Vec<_>>(), given, wanted)?;
                Self::Map(item, fields.keys().cloned().zip(items).collect::<Fields>().into())
            }
            (Self::Tuple(items), Type::Tuple(types), ..) if items.len() == types.len() => {
                Self::Tuple(items.iter().zip(types).map(|(item, own)| item.convert(own)).collect::<Result<_>>()?)
            }
            (_, Type::Object(types), _, Some(_)) => {
                let field = |(name, own): (&String, &Type)| Ok((name.clone(), self.attribute(name)?.convert(own)?));
                Self::Object(types.iter().map(field).collect::<Result<Fields>>()?.into())
            }
            _ => return Err(self.is_not(to.name())),
        })
    }
}
