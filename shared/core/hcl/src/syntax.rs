//! What a file says.

use crate::Value;

#[derive(Default)]
pub struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<Block>,
}

pub struct Attribute {
    pub name: String,
    pub line: usize,
    pub value: Expression,
}

pub struct Block {
    pub kind: String,
    pub labels: Vec<String>,
    pub line: usize,
    pub body: Body,
}

#[derive(Clone)]
pub struct Expression {
    pub line: usize,
    pub form: Form,
}

#[derive(Clone)]
pub enum Form {
    Literal(Value),
    Variable(String),
    Parenthesised(Box<Expression>),
    Tuple(Vec<Expression>),
    Object(Vec<(Expression, Expression)>),
    Call {
        name: String,
        arguments: Vec<Expression>,
        /// The last is followed by `...`.
        expands: bool,
    },
    Attribute(Box<Expression>, String),
    Index(Box<[Expression; 2]>),
    /// A source, and what is taken of each [`Form::Item`] of it.
    Splat(Box<[Expression; 2]>),
    Item,
    Negate(Box<Expression>),
    Not(Box<Expression>),
    Binary(Operator, Box<[Expression; 2]>),
    /// A condition, and the value if it holds and if not.
    Conditional(Box<[Expression; 3]>),
    For(Box<For>),
    /// The texts of these, in a row.
    Template(Vec<Expression>),
    /// The texts of the items of a `%{ for }`.
    Join(Box<Expression>),
}

#[derive(Clone)]
pub struct For {
    pub key_name: Option<String>,
    pub value_name: String,
    pub collection: Expression,
    /// If it makes an object.
    pub key: Option<Expression>,
    pub value: Expression,
    /// The values of one key make a list.
    pub groups: bool,
    pub condition: Option<Expression>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Plus,
    Minus,
    Times,
    Over,
    Modulo,
}

/// A use of a variable from outside the expression, with the names after it, as in `var.dir`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub names: Vec<String>,
    pub line: usize,
}

impl Body {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

impl For {
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.key_name.iter().chain([&self.value_name])
    }

    /// The parts that see its variables.
    fn inner(&self) -> impl Iterator<Item = &Expression> {
        self.key.iter().chain([&self.value]).chain(&self.condition)
    }
}

impl Expression {
    pub(crate) fn children(&self) -> Vec<&Self> {
        match &self.form {
            Form::Literal(_) | Form::Variable(_) | Form::Item => Vec::new(),
            Form::Parenthesised(inner)
            | Form::Attribute(inner, _)
            | Form::Negate(inner)
            | Form::Not(inner)
            | Form::Join(inner) => vec![inner],
            Form::Tuple(all) | Form::Template(all) | Form::Call { arguments: all, .. } => all.iter().collect(),
            Form::Object(fields) => fields.iter().flat_map(|(key, value)| [key, value]).collect(),
            Form::Index(both) | Form::Splat(both) | Form::Binary(_, both) => both.iter().collect(),
            Form::Conditional(all) => all.iter().collect(),
            Form::For(own) => [&own.collection].into_iter().chain(own.inner()).collect(),
        }
    }

    /// The names of a plain `a.b.c` or `a["b"].c`.
    pub(crate) fn path(&self) -> Option<Vec<String>> {
        let (inner, name) = match &self.form {
            Form::Variable(name) => return Some(vec![name.clone()]),
            Form::Attribute(inner, name) => (&**inner, name.clone()),
            Form::Index(both) => match &both[1].form {
                Form::Literal(Value::String(name)) => (&both[0], name.to_string()),
                _ => return None,
            },
            _ => return None,
        };
        Some([inner.path()?, vec![name]].concat())
    }

    pub fn references(&self) -> Vec<Reference> {
        match (self.path(), &self.form) {
            (Some(names), _) => vec![Reference { names, line: self.line }],
            (_, Form::For(own)) => {
                let inner = own.inner().flat_map(Self::references);
                let outer = inner.filter(|reference| own.names().all(|name| *name != reference.names[0]));
                own.collection.references().into_iter().chain(outer).collect()
            }
            _ => self.children().into_iter().flat_map(Self::references).collect(),
        }
    }

    /// The functions that it calls, each with its line.
    pub fn calls(&self) -> Vec<(&str, usize)> {
        let own = if let Form::Call { name, .. } = &self.form { Some((name.as_str(), self.line)) } else { None };
        own.into_iter().chain(self.children().into_iter().flat_map(Self::calls)).collect()
    }
}
