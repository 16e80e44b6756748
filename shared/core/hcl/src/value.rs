//! Values. They are cheap to copy.

use std::{collections::BTreeMap, rc::Rc};

use unicode_normalization::UnicodeNormalization;

use crate::{Error, Number, Result, Type};

pub type Fields = BTreeMap<String, Value>;

/// A list, a set and a map have the type of their items beside them.
#[derive(Clone, Debug)]
pub enum Value {
    Null(Type),
    Bool(bool),
    Number(Number),
    /// In Unicode's composed form.
    String(Rc<str>),
    Tuple(Rc<[Value]>),
    List(Type, Rc<[Value]>),
    /// In its order.
    Set(Type, Rc<[Value]>),
    Object(Rc<Fields>),
    Map(Type, Rc<Fields>),
}

pub fn composed(text: &str) -> String {
    if text.is_ascii() { text.to_owned() } else { text.nfc().collect() }
}

impl Value {
    pub const NULL: Self = Self::Null(Type::Any);

    pub fn string(text: impl AsRef<str>) -> Self {
        Self::String(composed(text.as_ref()).into())
    }

    pub fn count(count: usize) -> Self {
        Self::Number(Number::count(count as i64))
    }

    pub fn tuple(items: impl IntoIterator<Item = Self>) -> Self {
        Self::Tuple(items.into_iter().collect())
    }

    pub fn strings(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::List(Type::String, texts.into_iter().map(Self::string).collect())
    }

    pub fn object(fields: impl IntoIterator<Item = (String, Self)>) -> Self {
        // Of two with one name, the later counts.
        let mut all = Fields::new();
        all.extend(fields);
        Self::Object(all.into())
    }

    pub fn r#type(&self) -> Type {
        match self {
            Self::Null(own) => own.clone(),
            Self::Bool(_) => Type::Bool,
            Self::Number(_) => Type::Number,
            Self::String(_) => Type::String,
            Self::Tuple(items) => Type::Tuple(items.iter().map(Self::r#type).collect()),
            Self::List(item, _) => Type::List(item.clone().into()),
            Self::Set(item, _) => Type::Set(item.clone().into()),
            Self::Object(fields) => {
                Type::Object(fields.iter().map(|(name, field)| (name.clone(), field.r#type())).collect())
            }
            Self::Map(item, _) => Type::Map(item.clone().into()),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null(_))
    }

    /// Of a tuple, a list or a set.
    pub fn items(&self) -> Option<&[Self]> {
        match self {
            Self::Tuple(items) | Self::List(_, items) | Self::Set(_, items) => Some(items),
            _ => None,
        }
    }

    /// Of an object or a map.
    pub fn fields(&self) -> Option<&Fields> {
        match self {
            Self::Object(fields) | Self::Map(_, fields) => Some(fields),
            _ => None,
        }
    }

    /// The error for a value that is not what is wanted.
    pub(crate) fn is_not(&self, wanted: &str) -> Error {
        let found = if self.is_null() { "null" } else { self.r#type().name() };
        Error::invalid(format!("{wanted} is needed, but this is {found}"))
    }

    pub fn text(&self) -> Result<Rc<str>> {
        match self {
            Self::String(text) => Ok(text.clone()),
            Self::Number(number) => Ok(number.to_string().into()),
            Self::Bool(holds) => Ok(holds.to_string().into()),
            _ => Err(self.is_not("a string")),
        }
    }

    pub(crate) fn number(&self) -> Result<Number> {
        match self {
            Self::Number(number) => Ok(number.clone()),
            Self::String(text) => Number::parse(text),
            _ => Err(self.is_not("a number")),
        }
    }

    pub fn holds(&self) -> Result<bool> {
        match self {
            Self::Bool(holds) => Ok(*holds),
            Self::String(text) if matches!(&**text, "true" | "1") => Ok(true),
            Self::String(text) if matches!(&**text, "false" | "0") => Ok(false),
            _ => Err(self.is_not("true or false")),
        }
    }

    /// Each key and value, as `for` sees them.
    pub(crate) fn entries(&self) -> Result<Vec<(Self, Self)>> {
        match (self, self.items(), self.fields()) {
            (Self::Set(_, items), ..) => Ok(items.iter().map(|item| (item.clone(), item.clone())).collect()),
            (_, Some(items), _) => Ok((0..).map(Self::count).zip(items.iter().cloned()).collect()),
            (.., Some(fields)) => Ok(fields.iter().map(|(name, field)| (Self::string(name), field.clone())).collect()),
            _ => Err(self.is_not("a list, a set or a map")),
        }
    }

    /// Values of two types are never equal, unless both are null.
    pub(crate) fn equals(&self, other: &Self) -> bool {
        if self.is_null() || other.is_null() {
            return self.is_null() && other.is_null();
        }
        self.r#type() == other.r#type()
            && match (self, other) {
                (Self::Bool(own), Self::Bool(others)) => own == others,
                (Self::Number(own), Self::Number(others)) => own.equals(others),
                (Self::String(own), Self::String(others)) => own == others,
                _ => match (self.entries(), other.entries()) {
                    (Ok(own), Ok(others)) => {
                        own.len() == others.len()
                            && own
                                .iter()
                                .zip(&others)
                                .all(|(own, other)| own.0.equals(&other.0) && own.1.equals(&other.1))
                    }
                    _ => false,
                },
            }
    }

    pub(crate) fn attribute(&self, name: &str) -> Result<Self> {
        let fields = self.fields().ok_or_else(|| self.is_not("a map"))?;
        fields.get(name).cloned().ok_or_else(|| Error::invalid(format!("there is no attribute {name}")))
    }

    pub(crate) fn index(&self, key: &Self) -> Result<Self> {
        let found = match self {
            Self::Tuple(items) | Self::List(_, items) => {
                usize::try_from(key.number()?.whole()?).ok().and_then(|index| items.get(index))
            }
            Self::Object(fields) | Self::Map(_, fields) => fields.get(&*key.text()?),
            _ => return Err(self.is_not("a list or a map")),
        };
        found.cloned().ok_or_else(|| Error::invalid("the index or the key names no item"))
    }
}
