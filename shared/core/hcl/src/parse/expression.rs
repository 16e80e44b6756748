//! Expressions, from the loosest operator to a single term.

use super::{MAX_CHAIN, Parser, name_at, template::Kind};
use crate::{
    Error, Number, Result, Value,
    syntax::{Expression, For, Form, Operator},
};

/// Each level binds tighter than the one before.
const OPERATORS: [&[(&str, Operator)]; 6] = [
    &[("||", Operator::Or)],
    &[("&&", Operator::And)],
    &[("==", Operator::Equal), ("!=", Operator::NotEqual)],
    &[("<=", Operator::AtMost), (">=", Operator::AtLeast), ("<", Operator::Less), (">", Operator::Greater)],
    &[("+", Operator::Plus), ("-", Operator::Minus)],
    &[("*", Operator::Times), ("/", Operator::Over), ("%", Operator::Modulo)],
];

fn digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}

/// How long the number is that a text starts with.
fn number_length(text: &str) -> usize {
    let mut end = digits(text);
    if let Some(fraction @ 1..) = text[end..].strip_prefix('.').map(digits) {
        end += 1 + fraction;
    }
    if let Some(signed) = text[end..].strip_prefix(['e', 'E']) {
        let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
        if digits(unsigned) > 0 {
            end = text.len() - unsigned.len() + digits(unsigned);
        }
    }
    end
}

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Expression> {
        let condition = self.binary(0, &mut 0)?;
        if !self.eat("?") {
            return Ok(condition);
        }
        self.within(self.heeds_lines, |parser| {
            let (line, yes) = (condition.line, parser.expression()?);
            parser.expect(":")?;
            Ok(Expression { line, form: Form::Conditional([condition, yes, parser.expression()?].into()) })
        })
    }

    fn lengthen(&self, chain: &mut usize) -> Result<()> {
        *chain += 1;
        if *chain > MAX_CHAIN {
            return Err(self.error(format!("it has more than the limit of {MAX_CHAIN} operators in a chain")));
        }
        Ok(())
    }

    fn binary(&mut self, level: usize, chain: &mut usize) -> Result<Expression> {
        let Some(operators) = OPERATORS.get(level) else { return self.operand() };
        let mut left = self.binary(level + 1, chain)?;
        while let Some((_, operator)) = operators.iter().find(|(token, _)| self.eat(token)) {
            self.lengthen(chain)?;
            left = Expression {
                line: left.line,
                form: Form::Binary(*operator, [left, self.binary(level + 1, chain)?].into()),
            };
        }
        Ok(left)
    }

    fn operand(&mut self) -> Result<Expression> {
        let unary =
            [("-", Form::Negate as fn(_) -> _), ("!", Form::Not)].into_iter().find(|(token, _)| self.eat(token));
        if let Some((_, form)) = unary {
            let inner = self.within(self.heeds_lines, Self::operand)?;
            return Ok(Expression { line: inner.line, form: form(inner.into()) });
        }
        let term = self.term()?;
        self.steps(term)
    }

    /// One `.name` or `.0`, after its dot.
    fn dotted(&mut self, from: Expression) -> Result<Expression> {
        self.skip();
        let form = match self.take(digits(self.rest)) {
            "" => Form::Attribute(from.into(), self.name()?),
            index => {
                let index = Number::parse(index).map_err(|error| error.at(self.line))?;
                Form::Index([from, self.node(Form::Literal(Value::Number(index)))].into())
            }
        };
        Ok(self.node(form))
    }

    fn eat_dot(&mut self) -> bool {
        !self.sees("...") && self.eat(".")
    }

    /// The attributes, indexes and splats after a term.
    fn steps(&mut self, mut from: Expression) -> Result<Expression> {
        let mut chain = 0;
        loop {
            from = if self.eat_dot() {
                if self.eat("*") {
                    // This splat takes only what follows with dots.
                    let mut each = self.node(Form::Item);
                    while self.eat_dot() {
                        self.lengthen(&mut chain)?;
                        each = self.dotted(each)?;
                    }
                    self.node(Form::Splat([from, each].into()))
                } else {
                    self.dotted(from)?
                }
            } else if self.eat("[") {
                let key = self.within(false, |parser| {
                    let key = if parser.eat("*") { None } else { Some(parser.expression()?) };
                    parser.expect("]").map(|()| key)
                })?;
                let form = match key {
                    Some(key) => Form::Index([from, key].into()),
                    None => Form::Splat(
                        [from, self.within(self.heeds_lines, |parser| parser.steps(parser.node(Form::Item)))?].into(),
                    ),
                };
                self.node(form)
            } else {
                return Ok(from);
            };
            self.lengthen(&mut chain)?;
        }
    }

    fn term(&mut self) -> Result<Expression> {
        self.skip();
        let line = self.line;
        let form = if self.eat("\"") {
            self.template(Kind::Quoted)?.form
        } else if self.eat("<<") {
            self.heredoc()?.form
        } else if self.eat("(") {
            self.within(false, |parser| {
                let inner = parser.expression()?;
                parser.expect(")").map(|()| Form::Parenthesised(inner.into()))
            })?
        } else if self.eat("[") {
            self.within(false, Self::tuple)?
        } else if self.eat("{") {
            self.within(false, Self::object)?
        } else if digits(self.rest) > 0 {
            let number = Number::parse(self.take(number_length(self.rest)));
            Form::Literal(Value::Number(number.map_err(|error| error.at(line))?))
        } else if name_at(self.rest).is_empty() {
            return Err(self.expected("a value"));
        } else {
            self.named()?
        };
        Ok(Expression { line, form })
    }

    fn named(&mut self) -> Result<Form> {
        let mut name = self.name()?;
        while self.eat("::") {
            name = format!("{name}::{}", self.name()?);
        }
        if self.eat("(") {
            return self.within(false, |parser| parser.call(name));
        }
        Ok(match name.as_str() {
            "true" | "false" => Form::Literal(Value::Bool(name == "true")),
            "null" => Form::Literal(Value::NULL),
            _ => Form::Variable(name),
        })
    }

    /// Up to a closing bracket, which is left.
    fn list(&mut self, closing: &str) -> Result<Vec<Expression>> {
        let mut items = Vec::new();
        while !self.sees(closing) {
            items.push(self.expression()?);
            if !self.eat(",") {
                break;
            }
        }
        Ok(items)
    }

    fn call(&mut self, name: String) -> Result<Form> {
        let (arguments, expands) = (self.list(")")?, self.eat("..."));
        self.expect(")").map(|()| Form::Call { name, arguments, expands })
    }

    fn tuple(&mut self) -> Result<Form> {
        let form = if self.eat_word("for") { self.comprehension(false)? } else { Form::Tuple(self.list("]")?) };
        self.expect("]").map(|()| form)
    }

    fn object(&mut self) -> Result<Form> {
        if self.eat_word("for") {
            let form = self.comprehension(true)?;
            return self.expect("}").map(|()| form);
        }
        self.heeds_lines = true;
        let mut fields = Vec::new();
        loop {
            while self.eat("\n") {}
            if self.eat("}") {
                return Ok(Form::Object(fields));
            }
            let key = self.key()?;
            if !self.eat("=") && !self.eat(":") {
                return Err(self.expected("="));
            }
            fields.push((key, self.expression()?));
            if !(self.eat(",") || self.sees("\n") || self.sees("}")) {
                return Err(self.expected("a comma or the end of the line"));
            }
        }
    }

    /// A bare name is that name, and no variable.
    fn key(&mut self) -> Result<Expression> {
        let (word, key) = (name_at(self.rest), self.expression()?);
        match &key.form {
            Form::Variable(_) | Form::Literal(_) if !word.is_empty() => {
                Ok(Expression { form: Form::Literal(Value::string(word)), ..key })
            }
            Form::Attribute(..) | Form::Index(_) if key.path().is_some() => {
                Err(Error::invalid("put this key in quotes, or in parentheses if it is a reference").at(key.line))
            }
            _ => Ok(key),
        }
    }

    /// What follows `for`, up to its collection. The rest of it is not set.
    pub(super) fn for_head(&mut self) -> Result<For> {
        let first = self.name()?;
        let (key_name, value_name) = if self.eat(",") { (Some(first), self.name()?) } else { (None, first) };
        if !self.eat_word("in") {
            return Err(self.expected("in"));
        }
        let (collection, value) = (self.expression()?, self.node(Form::Item));
        Ok(For { key_name, value_name, collection, key: None, value, groups: false, condition: None })
    }

    fn comprehension(&mut self, makes_object: bool) -> Result<Form> {
        let mut own = self.for_head()?;
        self.expect(":")?;
        if makes_object {
            own.key = Some(self.expression()?);
            self.expect("=>")?;
        }
        own.value = self.expression()?;
        own.groups = makes_object && self.eat("...");
        if self.eat_word("if") {
            own.condition = Some(self.expression()?);
        }
        Ok(Form::For(own.into()))
    }
}
