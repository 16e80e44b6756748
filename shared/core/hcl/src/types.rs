//! Types, and a variable's `type`.

use std::collections::BTreeMap;

use crate::{
    Error, Result, Scope, Value,
    syntax::{Expression, Form},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// Not decided: that of a bare `null`, or of the items of an empty list.
    Any,
    String,
    Number,
    Bool,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    Object(BTreeMap<String, Type>),
}

impl Type {
    pub fn list(item: Self) -> Self {
        Self::List(item.into())
    }

    pub fn is_primitive(&self) -> bool {
        matches!(self, Self::String | Self::Number | Self::Bool)
    }

    /// The types directly within it.
    pub(crate) fn parts(&self) -> Vec<Self> {
        match self {
            Self::List(item) | Self::Set(item) | Self::Map(item) => vec![(**item).clone()],
            Self::Tuple(items) => items.clone(),
            Self::Object(fields) => fields.values().cloned().collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn has_any(&self) -> bool {
        *self == Self::Any || self.parts().iter().any(Self::has_any)
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Any => "null",
            Self::String => "a string",
            Self::Number => "a number",
            Self::Bool => "true or false",
            Self::List(_) | Self::Tuple(_) => "a list",
            Self::Set(_) => "a set",
            Self::Map(_) | Self::Object(_) => "a map",
        }
    }
}

/// A type whose objects may have optional fields.
pub struct Constraint {
    pub r#type: Type,
    /// In the order of the type's parts, each with its default if it is optional.
    parts: Vec<(Constraint, Option<Value>)>,
}

impl Constraint {
    fn simple(r#type: Type) -> Self {
        Self { r#type, parts: Vec::new() }
    }

    fn collection(kind: fn(Box<Type>) -> Type, item: Self) -> Self {
        Self { r#type: kind(item.r#type.clone().into()), parts: vec![(item, None)] }
    }

    fn field(expression: &Expression) -> Result<(Self, Option<Value>)> {
        match &expression.form {
            Form::Call { name, arguments, .. } if name == "optional" && (1..=2).contains(&arguments.len()) => {
                let own = Self::of(&arguments[0])?;
                let default =
                    arguments.get(1).map_or(Ok(Value::NULL), |default| default.evaluate(&Scope::default()))?;
                let default = own.convert(&default).map_err(|error| error.at(expression.line))?;
                Ok((own, Some(default)))
            }
            _ => Ok((Self::of(expression)?, None)),
        }
    }

    pub fn of(expression: &Expression) -> Result<Self> {
        let unknown = |name: &str| Error::invalid(format!("there is no type {name}")).at(expression.line);
        let (name, arguments) = match &expression.form {
            Form::Variable(name) => (name.as_str(), &[][..]),
            Form::Call { name, arguments, .. } => (name.as_str(), &arguments[..]),
            _ => return Err(unknown("of this form")),
        };
        Ok(match (name, arguments) {
            ("any", []) => Self::simple(Type::Any),
            ("string", []) => Self::simple(Type::String),
            ("number", []) => Self::simple(Type::Number),
            ("bool", []) => Self::simple(Type::Bool),
            ("list", []) => Self::collection(Type::List, Self::simple(Type::Any)),
            ("map", []) => Self::collection(Type::Map, Self::simple(Type::Any)),
            ("list", [item]) => Self::collection(Type::List, Self::of(item)?),
            ("set", [item]) => Self::collection(Type::Set, Self::of(item)?),
            ("map", [item]) => Self::collection(Type::Map, Self::of(item)?),
            ("tuple", [Expression { form: Form::Tuple(items), .. }]) => {
                let parts = items.iter().map(|item| Ok((Self::of(item)?, None))).collect::<Result<Vec<_>>>()?;
                Self { r#type: Type::Tuple(parts.iter().map(|(part, _)| part.r#type.clone()).collect()), parts }
            }
            ("object", [Expression { form: Form::Object(fields), .. }]) => {
                let field = |(key, field): &(Expression, Expression)| {
                    Ok((key.evaluate(&Scope::default())?.text()?.to_string(), Self::field(field)?))
                };
                let fields = fields.iter().map(field).collect::<Result<BTreeMap<_, _>>>()?;
                let types = fields.iter().map(|(name, (own, _))| (name.clone(), own.r#type.clone())).collect();
                Self { r#type: Type::Object(types), parts: fields.into_values().collect() }
            }
            _ => return Err(unknown(name)),
        })
    }

    fn with_defaults(&self, value: &Value) -> Value {
        match (&self.r#type, value.fields(), value.items()) {
            (Type::Object(types), Some(given), _) => {
                let field = |(name, (own, default)): (&String, &(Self, Option<Value>))| {
                    let field = given.get(name).filter(|field| !field.is_null() || default.is_none());
                    Some((name.clone(), own.with_defaults(field.or(default.as_ref())?)))
                };
                Value::object(types.keys().zip(&self.parts).filter_map(field))
            }
            (Type::Map(_), Some(given), _) if !given.is_empty() => {
                Value::object(given.iter().map(|(name, field)| (name.clone(), self.parts[0].0.with_defaults(field))))
            }
            (Type::List(item) | Type::Set(item), _, Some(given)) if !given.is_empty() && !item.parts().is_empty() => {
                Value::tuple(given.iter().map(|item| self.parts[0].0.with_defaults(item)))
            }
            (Type::Tuple(types), _, Some(given)) if matches!(value, Value::Tuple(_)) && types.len() == given.len() => {
                Value::tuple(given.iter().zip(&self.parts).map(|(item, (own, _))| own.with_defaults(item)))
            }
            _ => value.clone(),
        }
    }

    pub fn convert(&self, value: &Value) -> Result<Value> {
        self.with_defaults(value).convert(&self.r#type)
    }
}
