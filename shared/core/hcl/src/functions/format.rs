//! `format`, with `%s`, `%d`, `%q`, `%t` and `%v`, each with a width and the flags `-` and `0`.

use unicode_segmentation::UnicodeSegmentation;

use super::text::MAX_PADDING;
use crate::{Error, Result, Value, json::quoted};

fn unknown() -> Error {
    Error::unsupported("verb but %s, %d, %q, %t and %v, with a width and the flags - and 0")
}

fn shown(verb: char, value: &Value) -> Result<String> {
    Ok(match (verb, value) {
        ('v', Value::Number(number)) => number.general(),
        ('s', _) | ('v', Value::String(_)) => value.text()?.to_string(),
        ('v', _) => value.to_json(),
        ('q', _) => quoted(&value.text()?),
        ('t', _) => value.holds()?.to_string(),
        ('d', _) => value.number()?.integer().ok_or_else(|| Error::invalid("%d needs a whole number"))?.to_string(),
        _ => return Err(unknown()),
    })
}

fn padded(verb: char, flags: &str, width: usize, text: &str) -> String {
    let room = if verb == 't' { 0 } else { width.saturating_sub(text.graphemes(true).count()) };
    let (is_left, has_zeros) = (flags.contains('-'), flags.contains('0'));
    let padding = if has_zeros && !(is_left && verb == 'd') { "0" } else { " " }.repeat(room);
    match text.strip_prefix('-') {
        _ if is_left => format!("{text}{padding}"),
        Some(digits) if has_zeros && verb == 'd' => format!("-{padding}{digits}"),
        _ => format!("{padding}{text}"),
    }
}

pub fn format(a: &[Value]) -> Result<Value> {
    let (pattern, mut values, mut written) = (a[0].text()?, a[1..].iter(), String::new());
    let mut rest = &*pattern;
    while let Some((before, after)) = rest.split_once('%') {
        written += before;
        if let Some(after) = after.strip_prefix('%') {
            written.push('%');
            rest = after;
            continue;
        }
        let (flags, after) = after.split_at(after.len() - after.trim_start_matches(['-', '0']).len());
        let (width, after) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        let width = format!("0{width}").parse().ok().filter(|width| *width <= MAX_PADDING).ok_or_else(unknown)?;
        let verb = after.chars().next().filter(|verb| "sdqtv".contains(*verb)).ok_or_else(unknown)?;
        let value = values.next().ok_or_else(|| Error::invalid("it has fewer arguments than verbs"))?;
        written += &padded(verb, flags, width, &shown(verb, value)?);
        rest = &after[1..];
    }
    if values.next().is_some() {
        return Err(Error::invalid("it has more arguments than verbs"));
    }
    Ok(Value::string(written + rest))
}
