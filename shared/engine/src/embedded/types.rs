//! A variable's `type`, and converting a value to it. A set is a sorted list.

use hcl::{
    Expression,
    eval::{Context, Evaluate},
};
use serde_json::{Map, Value};

use super::functions;

pub enum Type {
    Any,
    String,
    Number,
    Bool,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    /// An optional field has a default, which may be null.
    Object(Vec<(String, Type, Option<Value>)>),
}

fn call(expression: &Expression) -> Option<(&str, &[Expression])> {
    let Expression::FuncCall(call) = expression else { return None };
    Some((call.name.name.as_str(), &call.args))
}

impl Type {
    pub fn of(expression: &Expression) -> Option<Self> {
        if let Expression::Variable(name) = expression {
            return Some(match name.as_str() {
                "any" => Self::Any,
                "string" => Self::String,
                "number" => Self::Number,
                "bool" => Self::Bool,
                "list" => Self::List(Self::Any.into()),
                "map" => Self::Map(Self::Any.into()),
                _ => return None,
            });
        }
        Some(match call(expression)? {
            ("list", [item]) => Self::List(Self::of(item)?.into()),
            ("set", [item]) => Self::Set(Self::of(item)?.into()),
            ("map", [item]) => Self::Map(Self::of(item)?.into()),
            ("tuple", [Expression::Array(items)]) => Self::Tuple(items.iter().map(Self::of).collect::<Option<_>>()?),
            ("object", [Expression::Object(fields)]) => {
                let field = |(name, field): (&hcl::ObjectKey, &Expression)| {
                    let (own, default) = match call(field) {
                        Some(("optional", [own])) => (own, Some(Value::Null)),
                        Some(("optional", [own, default])) => {
                            (own, Some(serde_json::to_value(default.evaluate(&Context::new()).ok()?).ok()?))
                        }
                        _ => (field, None),
                    };
                    Some((name.to_string().trim_matches('"').to_owned(), Self::of(own)?, default))
                };
                Self::Object(fields.iter().map(field).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    pub fn convert(&self, value: &Value) -> Option<Value> {
        let (text, items) = (
            || functions::text(value).ok(),
            |own: &Self| value.as_array()?.iter().map(|item| own.convert(item)).collect::<Option<Vec<_>>>(),
        );
        Some(match self {
            _ if value.is_null() => Value::Null,
            Self::Any => value.clone(),
            Self::String => text()?.into(),
            Self::Number => text()?.parse::<serde_json::Number>().ok()?.into(),
            Self::Bool => text()?.parse::<bool>().ok()?.into(),
            Self::List(own) => items(own)?.into(),
            Self::Set(own) => functions::set(items(own)?).into(),
            Self::Map(own) => {
                let fields = value.as_object()?.iter().map(|(name, field)| Some((name.clone(), own.convert(field)?)));
                fields.collect::<Option<Map<_, _>>>()?.into()
            }
            Self::Tuple(types) => {
                let items = value.as_array().filter(|items| items.len() == types.len())?;
                types.iter().zip(items).map(|(own, item)| own.convert(item)).collect::<Option<_>>()?
            }
            Self::Object(fields) => {
                let given = value.as_object()?;
                let field = |(name, own, default): &(String, Self, Option<Value>)| {
                    let field = given.get(name).filter(|field| !field.is_null() || default.is_none());
                    Some((name.clone(), own.convert(field.or(default.as_ref())?)?))
                };
                fields.iter().map(field).collect::<Option<Map<_, _>>>()?.into()
            }
        })
    }
}
