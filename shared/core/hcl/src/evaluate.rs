//! From an expression to its value.

use std::{cmp::Ordering, collections::BTreeMap};

use crate::{
    Error, Result, Type, Value,
    convert::unify,
    functions,
    syntax::{Expression, For, Form, Operator},
    value::Fields,
};

/// The name under which a splat's item stands. No variable can have it.
const ITEM: &str = "*";

/// The variables that an expression sees.
#[derive(Default)]
pub struct Scope<'a> {
    pub variables: Fields,
    outer: Option<&'a Scope<'a>>,
    /// It is that of a template file.
    pub(crate) is_in_file: bool,
}

impl<'a> Scope<'a> {
    pub fn new(variables: Fields) -> Self {
        Self { variables, ..Self::default() }
    }

    fn with(&'a self, variables: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { variables: variables.into_iter().collect(), outer: Some(self), is_in_file: self.is_in_file }
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.variables.get(name).or_else(|| self.outer?.get(name))
    }
}

/// What a part comes to whose errors count only if its value is used.
enum Spare {
    Value(Value),
    /// With the type that OpenTofu takes it to have all the same.
    Failed(Type, Error),
}

impl Spare {
    fn r#type(&self) -> Type {
        match self {
            Self::Value(value) => value.r#type(),
            Self::Failed(own, _) => own.clone(),
        }
    }

    fn used(self) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Failed(_, error) => Err(error),
        }
    }
}

fn binary(operator: Operator, left: &Value, right: &Value) -> Result<Value> {
    if matches!(operator, Operator::Equal | Operator::NotEqual) {
        return Ok(Value::Bool(left.equals(right) == (operator == Operator::Equal)));
    }
    let (left, right) = (left.number()?, right.number()?);
    let is = |order, or_equal| Ok(Value::Bool(left.compare(&right) == order || (or_equal && left.equals(&right))));
    let number = match operator {
        Operator::Less | Operator::AtMost => return is(Ordering::Less, operator == Operator::AtMost),
        Operator::Greater | Operator::AtLeast => return is(Ordering::Greater, operator == Operator::AtLeast),
        Operator::Plus => left.plus(&right),
        Operator::Minus => left.plus(&right.negated()),
        Operator::Times => left.times(&right),
        Operator::Over => left.over(&right),
        _ => left.modulo(&right),
    };
    number.map(Value::Number)
}

impl Expression {
    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Value> {
        self.value(scope).map_err(|error| error.at(self.line))
    }

    fn variable(name: &str, scope: &Scope<'_>) -> Result<Value> {
        // OpenTofu looks for these before it evaluates anything.
        scope
            .get(name)
            .cloned()
            .ok_or_else(|| Error { is_unsupported: true, ..Error::invalid(format!("there is no {name}")) })
    }

    fn value(&self, scope: &Scope<'_>) -> Result<Value> {
        let all = |parts: &[Self]| parts.iter().map(|part| part.evaluate(scope)).collect::<Result<Vec<_>>>();
        Ok(match &self.form {
            Form::Literal(value) => value.clone(),
            Form::Variable(name) => Self::variable(name, scope)?,
            Form::Item => Self::variable(ITEM, scope)?,
            Form::Parenthesised(inner) => inner.evaluate(scope)?,
            Form::Tuple(items) => Value::tuple(all(items)?),
            Form::Object(fields) => {
                let field = |(key, value): &(Self, Self)| Ok((key.text(scope)?, value.evaluate(scope)?));
                Value::object(fields.iter().map(field).collect::<Result<Vec<_>>>()?)
            }
            Form::Call { name, arguments, expands } => {
                let mut values = all(arguments)?;
                if let Some(last) = values.pop_if(|_| *expands) {
                    values.extend_from_slice(last.items().ok_or_else(|| last.is_not("a list"))?);
                }
                functions::call(name, &values, scope)?
            }
            Form::Attribute(from, name) => from.evaluate(scope)?.attribute(name)?,
            Form::Index(both) => both[0].evaluate(scope)?.index(&both[1].evaluate(scope)?)?,
            Form::Splat(both) => both[1].splat(&both[0].evaluate(scope)?, scope)?,
            Form::Negate(inner) => Value::Number(inner.evaluate(scope)?.number()?.negated()),
            Form::Not(inner) => Value::Bool(!inner.evaluate(scope)?.holds()?),
            Form::Binary(operator @ (Operator::And | Operator::Or), both) => {
                let left = both[0].evaluate(scope)?.holds()?;
                let is_decided = left == (*operator == Operator::Or);
                Value::Bool(match both[1].spare(scope)? {
                    Spare::Failed(Type::Any | Type::Bool, _) if is_decided => left,
                    Spare::Value(Value::Null(_)) => return Err(Error::unsupported("null beside && or ||")),
                    right => right.used()?.holds().map(|right| if is_decided { left } else { right })?,
                })
            }
            Form::Binary(operator, both) => binary(*operator, &both[0].evaluate(scope)?, &both[1].evaluate(scope)?)?,
            Form::Conditional(parts) => Self::conditional(parts, scope)?,
            Form::For(own) => own.evaluate(scope)?,
            Form::Template(parts) => {
                Value::string(parts.iter().map(|part| part.text(scope)).collect::<Result<String>>()?)
            }
            Form::Join(items) => {
                let items = items.evaluate(scope)?;
                Value::string(
                    items.items().unwrap_or_default().iter().map(Value::text).collect::<Result<Vec<_>>>()?.concat(),
                )
            }
        })
    }

    fn text(&self, scope: &Scope<'_>) -> Result<String> {
        Ok(self.evaluate(scope)?.text().map_err(|error| error.at(self.line))?.to_string())
    }

    fn spare(&self, scope: &Scope<'_>) -> Result<Spare> {
        match self.evaluate(scope) {
            Ok(value) => Ok(Spare::Value(value)),
            Err(error) if error.is_unsupported => Err(error),
            Err(error) => match self.type_when_failed(scope) {
                Some(own) => Ok(Spare::Failed(own, error)),
                None => Err(Error { is_unsupported: true, ..error }),
            },
        }
    }

    /// Absent where that is not sure.
    fn type_when_failed(&self, scope: &Scope<'_>) -> Option<Type> {
        let of = |part: &Self| part.spare(scope).ok().as_ref().map(Spare::r#type);
        // OpenTofu goes on with what a failed part gave, and may get a value from that.
        let is_blank = |part: &Self| match part.spare(scope) {
            Ok(Spare::Failed(own, _)) => own.parts().is_empty(),
            other => other.is_ok(),
        };
        Some(match &self.form {
            Form::Parenthesised(inner) => inner.type_when_failed(scope)?,
            Form::Call { .. } => Type::Any,
            Form::Attribute(from, _) if is_blank(from) => Type::Any,
            Form::Index(both) if both[1].evaluate(scope).is_ok() && is_blank(&both[0]) => Type::Any,
            Form::Splat(both) if both[0].evaluate(scope).is_err() => Type::Any,
            Form::For(own)
                if own.collection.evaluate(scope).and_then(|all| all.entries()).is_err()
                    && is_blank(&own.collection) =>
            {
                Type::Any
            }
            Form::Template(_) => Type::String,
            Form::Negate(_) => Type::Number,
            Form::Binary(Operator::Plus | Operator::Minus | Operator::Times | Operator::Over | Operator::Modulo, _) => {
                Type::Number
            }
            Form::Binary(Operator::And | Operator::Or, both)
                if both[0].evaluate(scope).is_err() && both[1].evaluate(scope).is_ok() =>
            {
                return None;
            }
            Form::Not(_) | Form::Binary(..) => Type::Bool,
            Form::Tuple(items) => Type::Tuple(items.iter().map(of).collect::<Option<_>>()?),
            Form::Object(fields) => {
                let field = |(key, value): &(Self, Self)| Some((key.text(scope).ok()?, of(value)?));
                Type::Object(fields.iter().map(field).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    /// The result has the type that both branches can take.
    fn conditional([condition, yes, no]: &[Self; 3], scope: &Scope<'_>) -> Result<Value> {
        let (chosen, other) = if condition.evaluate(scope)?.holds()? { (yes, no) } else { (no, yes) };
        let (value, other) = (chosen.evaluate(scope)?, other.spare(scope)?.r#type());
        match (value.r#type(), other) {
            (_, Type::Any) => Ok(value),
            (Type::Any, other) => value.convert(&other),
            (own, other) if own == other => Ok(value),
            (own, other) => {
                let both = if std::ptr::eq(chosen, yes) { [own, other] } else { [other, own] };
                value.convert(&unify(&both).map_err(|error| Error {
                    message: format!("its two results differ: {}", error.message),
                    ..error
                })?)
            }
        }
    }

    /// The type that this gives for an item of a type.
    fn type_for_item(&self, item: &Type) -> Option<Type> {
        match &self.form {
            Form::Item => Some(item.clone()),
            Form::Attribute(from, name) => match from.type_for_item(item)? {
                Type::Object(fields) => fields.get(name).cloned(),
                Type::Map(field) => Some(*field),
                Type::Any => Some(Type::Any),
                _ => None,
            },
            _ => None,
        }
    }

    fn splat(&self, source: &Value, scope: &Scope<'_>) -> Result<Value> {
        let each = |item: &Value| self.evaluate(&scope.with([(ITEM.to_owned(), item.clone())]));
        match source {
            Value::Null(Type::List(_) | Type::Set(_) | Type::Tuple(_)) => Err(source.is_not("a list")),
            Value::Null(_) => Ok(Value::tuple([])),
            Value::Tuple(items) => Ok(Value::Tuple(items.iter().map(each).collect::<Result<_>>()?)),
            Value::List(item, items) | Value::Set(item, items) => {
                let found = items.iter().map(each).collect::<Result<Vec<_>>>()?;
                let item = found.first().map(Value::r#type).or_else(|| self.type_for_item(item));
                let item = item.filter(|item| found.iter().all(|own| own.r#type() == *item));
                Ok(Value::List(item.ok_or_else(|| Error::unsupported("type for this splat"))?, found.into()))
            }
            single => Ok(Value::tuple([each(single)?])),
        }
    }

    fn is_collection(&self) -> bool {
        match &self.form {
            Form::Parenthesised(inner) => inner.is_collection(),
            form => matches!(form, Form::Tuple(_) | Form::Object(_)),
        }
    }

    /// Evaluates the parts that use none of these variables, and gives the value if that is all of it.
    fn without(&self, unknown: &[&String], scope: &Scope<'_>) -> Result<Option<Value>> {
        if self.references().iter().all(|reference| !unknown.contains(&&reference.names[0])) {
            return self.evaluate(scope).map(Some);
        }
        match &self.form {
            Form::Conditional(parts) => _ = parts[0].without(unknown, scope)?,
            // OpenTofu goes on with the parts that it knows, and may find a fault that shows in no other way.
            Form::Tuple(_) | Form::Object(_) => {
                return Err(Error::unsupported("list or map of the item in the condition of an empty for"));
            }
            Form::Call { arguments, .. } => {
                let parts =
                    arguments.iter().flat_map(|own| if own.is_collection() { own.children() } else { vec![own] });
                parts.into_iter().try_for_each(|part| part.without(unknown, scope).map(drop))?;
            }
            Form::For(own) => _ = own.collection.without(unknown, scope)?,
            Form::Splat(both) => _ = both[0].without(unknown, scope)?,
            _ => self.children().into_iter().try_for_each(|part| part.without(unknown, scope).map(drop))?,
        }
        Ok(None)
    }
}

impl For {
    fn evaluate(&self, scope: &Scope<'_>) -> Result<Value> {
        let entries = self.collection.evaluate(scope)?.entries()?;
        // OpenTofu tries the condition once before it knows any item.
        if let Some(condition) = self.condition.as_ref().filter(|_| entries.is_empty()) {
            condition.without(&self.names().collect::<Vec<_>>(), scope)?.as_ref().map(Value::holds).transpose()?;
        }
        let (mut items, mut groups) = (Vec::new(), BTreeMap::<String, Vec<Value>>::new());
        for (key, value) in entries {
            let key = self.key_name.clone().map(|name| (name, key));
            let inner = scope.with(key.into_iter().chain([(self.value_name.clone(), value)]));
            if !self.condition.as_ref().map_or(Ok(true), |condition| condition.evaluate(&inner)?.holds())? {
                continue;
            }
            let group = match &self.key {
                Some(key) => groups.entry(key.text(&inner)?).or_default(),
                None => &mut items,
            };
            group.push(self.value.evaluate(&inner)?);
            if self.key.is_some() && !self.groups && group.len() > 1 {
                return Err(Error::invalid("two items give the same key; write ... after the value to group them"));
            }
        }
        let field = |(key, mut group): (String, Vec<Value>)| {
            (key, if self.groups { Value::tuple(group) } else { group.remove(0) })
        };
        Ok(if self.key.is_some() { Value::object(groups.into_iter().map(field)) } else { Value::tuple(items) })
    }
}
