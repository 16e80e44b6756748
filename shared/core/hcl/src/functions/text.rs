//! Functions of text. A letter is what a reader takes for one, so an emoji of five code points has the length 1.

use std::rc::Rc;

use data_encoding::BASE64_MIME_PERMISSIVE;
use unicode_segmentation::UnicodeSegmentation;

use crate::{Error, Result, Type, Value};

pub const MAX_PADDING: usize = 100_000;

/// The items of a list, as strings.
pub fn texts(list: &Value) -> Result<Vec<Rc<str>>> {
    let list = list.convert(&Type::list(Type::String))?;
    list.items().ok_or_else(|| list.is_not("a list"))?.iter().map(Value::text).collect()
}

pub fn base64decode(a: &[Value]) -> Result<Value> {
    let (text, wrong) = (a[0].text()?.replace(['\r', '\n'], ""), || Error::invalid("it is not text in base64"));
    // The decoder would read on after padding.
    if text.trim_end_matches('=').contains('=') {
        return Err(wrong());
    }
    let bytes = BASE64_MIME_PERMISSIVE.decode(text.as_bytes()).map_err(|_| wrong())?;
    String::from_utf8(bytes).map(Value::string).map_err(|_| wrong())
}

pub fn indent(a: &[Value]) -> Result<Value> {
    let spaces = usize::try_from(a[0].number()?.whole()?).map_err(|_| Error::invalid("the count is below 0"))?;
    if spaces > MAX_PADDING {
        return Err(Error::unsupported("indent that is so wide"));
    }
    Ok(Value::string(a[1].text()?.replace('\n', &format!("\n{}", " ".repeat(spaces)))))
}

pub fn join(a: &[Value]) -> Result<Value> {
    Ok(Value::string(a[1..].iter().map(texts).collect::<Result<Vec<_>>>()?.concat().join(&a[0].text()?)))
}

/// Letter by letter: one that would become several stays as it is.
pub fn upper(a: &[Value]) -> Result<Value> {
    let one = |letter: char| match letter.to_uppercase() {
        mut upper if upper.len() == 1 => Ok(upper.next().unwrap_or(letter)),
        _ if ('\u{1f80}'..='\u{1fff}').contains(&letter) => Err(Error::unsupported("capital for this Greek letter")),
        _ => Ok(letter),
    };
    a[0].text()?.chars().map(one).collect::<Result<String>>().map(Value::string)
}

pub fn lower(a: &[Value]) -> Result<Value> {
    Ok(Value::string(a[0].text()?.chars().filter_map(|letter| letter.to_lowercase().next()).collect::<String>()))
}

pub fn replace(a: &[Value]) -> Result<Value> {
    let (text, pattern, new) = (a[0].text()?, a[1].text()?, a[2].text()?);
    if pattern.len() > 1 && pattern.starts_with('/') && pattern.ends_with('/') {
        return Err(Error::unsupported("regular expressions"));
    }
    Ok(Value::string(text.replace(&*pattern, &new)))
}

pub fn sort(a: &[Value]) -> Result<Value> {
    let mut texts = texts(&a[0])?;
    texts.sort();
    Ok(Value::strings(texts))
}

pub fn split(a: &[Value]) -> Result<Value> {
    let (separator, text) = (a[0].text()?, a[1].text()?);
    Ok(Value::strings(text.split(&*separator).filter(|part| !(separator.is_empty() && part.is_empty()))))
}

pub fn substr(a: &[Value]) -> Result<Value> {
    let (text, offset, length) = (a[0].text()?, a[1].number()?.whole()?, a[2].number()?.whole()?);
    let letters: Vec<_> = text.graphemes(true).collect();
    let start = if offset < 0 { (letters.len() as i64 + offset).max(0) } else { offset };
    // From the end, OpenTofu takes a length of 0 for all the rest.
    let length = if length < 0 || (length == 0 && offset < 0) { usize::MAX } else { length as usize };
    Ok(Value::string(letters.into_iter().skip(start as usize).take(length).collect::<String>()))
}
