//! From text to syntax: the cursor, and a file's attributes and blocks.

mod expression;
mod template;

use std::collections::HashSet;

use crate::{
    Error, Result, Value,
    syntax::{Attribute, Block, Body, Expression, Form},
};

/// These two bound how deep anything recurses over an expression.
const MAX_DEPTH: usize = 64;
const MAX_CHAIN: usize = 128;

struct Parser<'a> {
    rest: &'a str,
    line: usize,
    /// A line's end ends an expression, as it does outside brackets.
    heeds_lines: bool,
    depth: usize,
}

pub fn parse_body(text: &str) -> Result<Body> {
    let mut parser = Parser::new(text);
    let body = parser.body()?;
    if parser.rest.is_empty() { Ok(body) } else { Err(parser.expected("an attribute or a block")) }
}

pub fn parse_expression(text: &str) -> Result<Expression> {
    let mut parser = Parser { heeds_lines: false, ..Parser::new(text) };
    let expression = parser.expression()?;
    parser.skip();
    if parser.rest.is_empty() { Ok(expression) } else { Err(parser.expected("the end")) }
}

/// A whole file as a template.
pub fn parse_template(text: &str) -> Result<Expression> {
    Parser::new(text).template(template::Kind::File)
}

fn is_name_start(letter: char) -> bool {
    letter == '_' || unicode_ident::is_xid_start(letter)
}

fn name_at(text: &str) -> &str {
    let end = text.find(|letter| letter != '-' && !unicode_ident::is_xid_continue(letter)).unwrap_or(text.len());
    if text.starts_with(is_name_start) { &text[..end] } else { "" }
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && name_at(text) == text
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        Self { rest: text.strip_prefix('\u{feff}').unwrap_or(text), line: 1, heeds_lines: true, depth: 0 }
    }

    fn error(&self, message: impl Into<String>) -> Error {
        Error::invalid(message).at(self.line)
    }

    fn expected(&self, what: &str) -> Error {
        self.error(format!("expected {what}"))
    }

    fn node(&self, form: Form) -> Expression {
        Expression { line: self.line, form }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        self.line += taken.matches('\n').count();
        taken
    }

    /// Passes over spaces and comments, and over line ends where they mean nothing.
    fn skip(&mut self) {
        loop {
            let rest = self.rest;
            let bytes = match rest.as_bytes() {
                [b' ' | b'\t', ..] | [b'\r', b'\n', ..] => 1,
                [b'\n', ..] if !self.heeds_lines => 1,
                [b'#', ..] | [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => rest[2..].find("*/").map_or(0, |end| end + 4),
                _ => 0,
            };
            if self.take(bytes).is_empty() {
                return;
            }
        }
    }

    fn sees(&mut self, token: &str) -> bool {
        self.skip();
        self.rest.starts_with(token)
    }

    fn eat(&mut self, token: &str) -> bool {
        self.sees(token) && !self.take(token.len()).is_empty()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn eat_word(&mut self, word: &str) -> bool {
        self.skip();
        name_at(self.rest) == word && self.eat(word)
    }

    fn name(&mut self) -> Result<String> {
        self.skip();
        match self.take(name_at(self.rest).len()) {
            "" => Err(self.expected("a name")),
            name => Ok(name.to_owned()),
        }
    }

    /// Reads something one level deeper.
    fn within<T>(&mut self, heeds_lines: bool, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(self.error(format!("its nesting depth is more than the limit of {MAX_DEPTH}")));
        }
        let outer = std::mem::replace(&mut self.heeds_lines, heeds_lines);
        self.depth += 1;
        let inner = read(self)?;
        (self.depth, self.heeds_lines) = (self.depth - 1, outer);
        Ok(inner)
    }

    fn body(&mut self) -> Result<Body> {
        let (mut body, mut names) = (Body::default(), HashSet::new());
        loop {
            while self.eat("\n") {}
            if self.rest.is_empty() || self.sees("}") {
                return Ok(body);
            }
            let (line, name) = (self.line, self.name()?);
            if !self.eat("=") {
                body.blocks.push(self.block(name, line)?);
            } else if names.insert(name.clone()) {
                body.attributes.push(Attribute { name, line, value: self.expression()? });
            } else {
                return Err(self.error(format!("{name} is given twice")));
            }
            if !(self.sees("\n") || self.sees("}") || self.rest.is_empty()) {
                return Err(self.expected("the end of the line"));
            }
        }
    }

    fn block(&mut self, kind: String, line: usize) -> Result<Block> {
        let mut labels = Vec::new();
        while !self.eat("{") {
            labels.push(match self.eat("\"") {
                false => self.name().map_err(|_| self.expected("=, a label or {"))?,
                true => match self.template(template::Kind::Quoted)?.form {
                    Form::Literal(Value::String(label)) => label.to_string(),
                    _ => return Err(self.expected("a label of plain text")),
                },
            });
        }
        let body = self.within(true, Self::body)?;
        self.expect("}")?;
        Ok(Block { kind, labels, line, body })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    const PIECES: &str =
        "a|b |=|{|}|[|]|(|)|\"|${|%{|~|if|for|in|endif|\n|\r\n|<<-E\n|E\n|\\|u00e9|é|1|.|*|?|:|,|#|/*|$|-|=>|...";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn anything_is_read_or_refused_with_one_of_its_lines(pieces in vec(select(PIECES.split('|').collect::<Vec<_>>()), 0..16)) {
            let text = format!("a = {}", pieces.concat());
            let value = parse_body(&text).and_then(|body| body.attributes[0].value.evaluate(&crate::Scope::default()));
            prop_assert!(value.err().is_none_or(|error| (1..=text.split('\n').count()).contains(&error.line)));
        }
    }
}
