//! Quoted strings, heredocs and template files.
//!
//! Text is cut into pieces first, one for each line outside quotes. That matters: `~` strips the space of only the piece beside
//! it, and `<<-` then measures the pieces that still start a line.

use std::{iter::Peekable, vec::IntoIter};

use unicode_segmentation::UnicodeSegmentation;

use super::{Parser, name_at};
use crate::{
    Error, Result, Value,
    syntax::{Expression, For, Form},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind<'a> {
    Quoted,
    Heredoc { marker: &'a str, is_indented: bool },
    File,
}

enum Piece {
    Text(String),
    Value(Expression),
    If(Expression),
    For(Box<For>),
    /// `else`, `endif` or `endfor`.
    End(&'static str),
}

type Pieces = Peekable<IntoIter<Piece>>;

/// Takes away the indentation that all lines share. A blank one neither counts nor loses any.
fn unindent(pieces: &mut [Piece]) {
    let (mut least, mut starts_line, mut indented) = (usize::MAX, true, Vec::new());
    for piece in pieces {
        let Piece::Text(text) = piece else {
            least = if std::mem::take(&mut starts_line) { 0 } else { least };
            continue;
        };
        let (ends_line, rest) = (text.ends_with('\n'), text.trim_start().len());
        if std::mem::replace(&mut starts_line, ends_line) && !(rest == 0 && ends_line) {
            least = least.min(text[..text.len() - rest].graphemes(true).count());
            indented.push(text);
        }
    }
    for text in indented {
        *text = text.graphemes(true).skip(least).collect();
    }
}

impl Parser<'_> {
    /// After its `<<`.
    pub(super) fn heredoc(&mut self) -> Result<Expression> {
        let is_indented = self.rest.starts_with('-');
        self.take(is_indented.into());
        let marker = self.take(name_at(self.rest).len());
        let line_end = ["\n", "\r\n"].into_iter().find(|end| self.rest.starts_with(end) && !marker.is_empty());
        self.take(line_end.ok_or_else(|| self.expected("a marker and the end of the line after <<"))?.len());
        self.template(Kind::Heredoc { marker, is_indented })
    }

    /// After its opening, and with its end.
    pub(super) fn template(&mut self, kind: Kind<'_>) -> Result<Expression> {
        let (line, mut pieces) = (self.line, self.pieces(kind)?);
        if matches!(kind, Kind::Heredoc { is_indented: true, .. }) {
            unindent(&mut pieces);
        }
        // One that has nothing but a value is that value, of whatever type.
        if let [Piece::Value(only)] = &mut pieces[..] {
            let only = std::mem::replace(only, self.node(Form::Item));
            return Ok(Expression { line, form: Form::Parenthesised(only.into()) });
        }
        let mut pieces = pieces.into_iter().peekable();
        let whole = self.sequence(&mut pieces)?;
        match pieces.next() {
            Some(Piece::End(word)) => Err(self.error(format!("this %{{ {word} }} has no beginning"))),
            _ => Ok(Expression { line, ..whole }),
        }
    }

    fn ends(&mut self, kind: Kind<'_>, starts_line: bool) -> Result<bool> {
        let end = match kind {
            Kind::File => return Ok(self.rest.is_empty()),
            Kind::Quoted if self.rest.is_empty() || self.rest.starts_with(['\n', '\r']) => {
                return Err(self.expected("\""));
            }
            Kind::Heredoc { marker, .. } if self.rest.is_empty() => return Err(self.expected(marker)),
            Kind::Quoted => self.rest.starts_with('"').then_some(1),
            Kind::Heredoc { marker, .. } => {
                let line = if starts_line { self.rest.split('\n').next().unwrap_or_default() } else { "" };
                (line.trim() == marker).then_some(line.len())
            }
        };
        Ok(end.map(|bytes| self.take(bytes)).is_some())
    }

    fn pieces(&mut self, kind: Kind<'_>) -> Result<Vec<Piece>> {
        let (mut pieces, mut starts_line, mut strips_next) = (Vec::new(), true, false);
        while !self.ends(kind, starts_line)? {
            if !self.rest.starts_with("${") && !self.rest.starts_with("%{") {
                let text = self.text(kind)?;
                starts_line = text.ends_with('\n');
                pieces.push(Piece::Text(if std::mem::take(&mut strips_next) {
                    text.trim_start().to_owned()
                } else {
                    text
                }));
                continue;
            }
            let is_value = self.take(2) == "${";
            if self.rest.starts_with('~') {
                self.take(1);
                if let Some(Piece::Text(before)) = pieces.last_mut() {
                    let space = before.split_off(before.trim_end().len());
                    // OpenTofu reads the byte after a $ or a % along with it, and then may not strip that byte.
                    if before.ends_with(['$', '%']) && matches!(space.get(1..), Some("\n" | "\r\n")) {
                        return Err(Error::unsupported("~ after a line that ends in $ or % and a space").at(self.line));
                    }
                }
            }
            pieces.push(self.within(false, |parser| {
                let piece = if is_value { Piece::Value(parser.expression()?) } else { parser.directive()? };
                strips_next = parser.eat("~}");
                if strips_next { Ok(piece) } else { parser.expect("}").map(|()| piece) }
            })?);
            starts_line = false;
        }
        Ok(pieces)
    }

    fn directive(&mut self) -> Result<Piece> {
        if self.eat_word("if") {
            return self.expression().map(Piece::If);
        } else if self.eat_word("for") {
            return self.for_head().map(|head| Piece::For(head.into()));
        }
        let end = ["else", "endif", "endfor"].into_iter().find(|word| self.eat_word(word));
        end.map(Piece::End).ok_or_else(|| self.expected("if, else, endif, for or endfor"))
    }

    /// Up to the next `${` or `%{`, the closing quote, or the end of the line.
    fn text(&mut self, kind: Kind<'_>) -> Result<String> {
        let mut text = String::new();
        while let Some(letter) = self.rest.chars().next() {
            match self.rest.as_bytes() {
                [b'$', b'$', b'{', ..] | [b'%', b'%', b'{', ..] => text += &self.take(3)[1..],
                [b'$' | b'%', b'{', ..] => break,
                [b'"' | b'\n' | b'\r', ..] if kind == Kind::Quoted => break,
                [b'\\', ..] if kind == Kind::Quoted => text.push(self.escape()?),
                [b'\r', next, ..] if *next != b'\n' => return Err(self.error("a CR may stand only before an LF")),
                [b'\n', ..] => return Ok(text + self.take(1)),
                _ => text += self.take(letter.len_utf8()),
            }
        }
        Ok(text)
    }

    fn escape(&mut self) -> Result<char> {
        let unicode = |digits: usize| {
            let hex = self.rest.get(2..2 + digits).filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, 2 + digits))
        };
        let found = match self.rest.as_bytes().get(1) {
            Some(b'n') => Some(('\n', 2)),
            Some(b'r') => Some(('\r', 2)),
            Some(b't') => Some(('\t', 2)),
            Some(own @ (b'"' | b'\\')) => Some((char::from(*own), 2)),
            Some(b'u') => unicode(4),
            Some(b'U') => unicode(8),
            _ => None,
        };
        let (letter, bytes) = found.ok_or_else(|| self.expected(r#"\n, \r, \t, \", \\ or \uNNNN"#))?;
        self.take(bytes);
        Ok(letter)
    }

    fn nested(&mut self, pieces: &mut Pieces) -> Result<Expression> {
        self.within(self.heeds_lines, |parser| parser.sequence(pieces))
    }

    /// Up to an `else` or an end, which is left.
    fn sequence(&mut self, pieces: &mut Pieces) -> Result<Expression> {
        let ends_with = |pieces: &mut Pieces, word| {
            pieces.next_if(|next| matches!(next, Piece::End(own) if *own == word)).is_some()
        };
        let mut parts = Vec::new();
        while let Some(piece) = pieces.next_if(|next| !matches!(next, Piece::End(_))) {
            let (form, end) = match piece {
                Piece::Text(text) => (Form::Literal(Value::string(text)), None),
                Piece::Value(value) => {
                    parts.push(value);
                    continue;
                }
                Piece::If(condition) => {
                    let yes = self.nested(pieces)?;
                    let no = if ends_with(pieces, "else") {
                        self.nested(pieces)?
                    } else {
                        self.node(Form::Template(Vec::new()))
                    };
                    (Form::Conditional([condition, yes, no].into()), Some("endif"))
                }
                Piece::For(mut own) => {
                    own.value = self.nested(pieces)?;
                    (Form::Join(Expression { line: own.collection.line, form: Form::For(own) }.into()), Some("endfor"))
                }
                Piece::End(_) => break,
            };
            if let Some(end) = end.filter(|end| !ends_with(pieces, *end)) {
                return Err(self.expected(&format!("%{{ {end} }}")));
            }
            parts.push(self.node(form));
        }
        Ok(match &parts[..] {
            [] => self.node(Form::Literal(Value::string(""))),
            [only @ Expression { form: Form::Literal(Value::String(_)), .. }] => only.clone(),
            _ => self.node(Form::Template(parts)),
        })
    }
}
