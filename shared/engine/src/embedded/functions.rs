//! The common functions of Terraform's language.

use std::path::Path;

use data_encoding::{BASE64, HEXLOWER};
use hcl::eval::{Context, Evaluate, Func, FuncDef, ParamType};
use serde_json::{Map, Value, json};

use crate::source::tidy;

type Outcome<T = Value> = Result<T, String>;

const MAX_RANGE: usize = 1024;

struct Arguments(Vec<Value>);

pub fn text(value: &Value) -> Outcome<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err("a string is needed".into()),
    }
}

fn number(value: &Value) -> Outcome<f64> {
    text(value)
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|number: &f64| number.is_finite())
        .ok_or_else(|| "a number is needed".into())
}

fn whole(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 9e15 { json!(number as i64) } else { json!(number) }
}

impl Arguments {
    fn any(&self, index: usize) -> Outcome<&Value> {
        self.0.get(index).ok_or_else(|| format!("it needs {} arguments at least", index + 1))
    }

    fn text(&self, index: usize) -> Outcome<String> {
        text(self.any(index)?)
    }

    fn number(&self, index: usize) -> Outcome<f64> {
        number(self.any(index)?)
    }

    fn list(&self, index: usize) -> Outcome<Vec<Value>> {
        self.any(index)?.as_array().cloned().ok_or_else(|| "a list is needed".into())
    }

    fn texts(&self, index: usize) -> Outcome<Vec<String>> {
        self.list(index)?.iter().map(text).collect()
    }

    /// In the order of its keys.
    fn map(&self, index: usize) -> Outcome<Map<String, Value>> {
        let mut map = self.any(index)?.as_object().cloned().ok_or("a map is needed")?;
        map.sort_keys();
        Ok(map)
    }

    fn numbers(&self) -> Outcome<Vec<f64>> {
        (0..self.0.len().max(1)).map(|index| self.number(index)).collect()
    }

    fn file(&self) -> Outcome<String> {
        outrigger_identity::files::read(Path::new(&self.text(0)?)).map_err(|error| error.to_string())
    }
}

fn distinct(list: Vec<Value>) -> Vec<Value> {
    let mut seen = std::collections::HashSet::new();
    list.into_iter().filter(|item| seen.insert(item.to_string())).collect()
}

pub fn set(list: Vec<Value>) -> Vec<Value> {
    let mut set = distinct(list);
    set.sort_by_key(|item| (item.as_i64(), item.as_str().map(str::to_owned)));
    set
}

fn flatten(list: Vec<Value>) -> Vec<Value> {
    list.into_iter().flat_map(|item| if let Value::Array(inner) = item { flatten(inner) } else { vec![item] }).collect()
}

/// `%s`, `%d`, `%q` and `%v`, each with an optional width.
fn format(a: &Arguments) -> Outcome {
    let (pattern, mut written, mut used) = (a.text(0)?, String::new(), 0);
    let mut rest = pattern.as_str();
    while let Some((before, after)) = rest.split_once('%') {
        let (flags, verb) = after.split_at(
            after.find(|letter: char| !letter.is_ascii_digit() && letter != '-').ok_or("the pattern ends in %")?,
        );
        used += usize::from(!verb.starts_with('%'));
        let shown = match verb.as_bytes()[0] {
            b'%' => "%".into(),
            b's' => a.text(used)?,
            b'd' => whole(a.number(used)?).as_i64().ok_or("%d needs a whole number")?.to_string(),
            b'q' => json!(a.text(used)?).to_string(),
            b'v' => a.text(used).or_else(|_| a.any(used).map(Value::to_string))?,
            _ => return Err("the embedded engine has only %s, %d, %q and %v".into()),
        };
        let width = flags.trim_start_matches('-').parse::<u8>().map_or(0, usize::from);
        written += before;
        written += &match (flags.as_bytes().first(), shown.parse::<i64>()) {
            (Some(b'-'), _) => format!("{shown:<width$}"),
            (Some(b'0'), Ok(number)) => format!("{number:0width$}"),
            _ => format!("{shown:>width$}"),
        };
        rest = &verb[1..];
    }
    Ok((written + rest).into())
}

fn range(a: &Arguments) -> Outcome {
    let (start, end, step) = match a.numbers()?[..] {
        [end] => (0.0, end, end.signum()),
        [start, end] => (start, end, (end - start).signum()),
        [start, end, step] => (start, end, step),
        _ => return Err("it takes 1 to 3 arguments".into()),
    };
    let numbers = (0..=MAX_RANGE)
        .map(|index| start + step * index as f64)
        .take_while(|number| if step < 0.0 { *number > end } else { *number < end });
    Some(numbers.map(whole).collect::<Vec<_>>())
        .filter(|list| list.len() <= MAX_RANGE)
        .map(Value::from)
        .ok_or_else(|| "it gives more than 1024 numbers".into())
}

fn substr(a: &Arguments) -> Outcome {
    let (letters, offset, length) = (a.text(0)?.chars().collect::<Vec<_>>(), a.number(1)?, a.number(2)?);
    let start = if offset < 0.0 { letters.len() as f64 + offset } else { offset } as usize;
    Ok(letters
        .into_iter()
        .skip(start)
        .take(if length < 0.0 { usize::MAX } else { length as usize })
        .collect::<String>()
        .into())
}

fn template_file(a: &Arguments) -> Outcome {
    let mut context = context(|name| name != "templatefile");
    for (name, value) in a.map(1)? {
        context.declare_var(hcl::Identifier::sanitized(name), hcl::to_value(value).map_err(|error| error.to_string())?);
    }
    let template: hcl::Template = tidy(&a.file()?).parse().map_err(|error: hcl::Error| error.to_string())?;
    template.evaluate(&context).map(Value::from).map_err(|error| error.kind().to_string())
}

macro_rules! functions {
    ($a:ident; $($name:literal => $value:expr,)*) => {
        pub const ALL: &[(&str, Func)] = &[$(($name, |arguments| {
            let $a = &Arguments(arguments.iter().map(|argument| json!(argument)).collect());
            hcl::to_value($value).map_err(|error| error.to_string())
        }),)*];
    };
}

functions! { a;
    "abs" => whole(a.number(0)?.abs()),
    "base64decode" => BASE64.decode(a.text(0)?.as_bytes()).ok().and_then(|bytes| String::from_utf8(bytes).ok()).ok_or("it is not text in base64")?,
    "base64encode" => BASE64.encode(a.text(0)?.as_bytes()),
    "basename" => Path::new(&a.text(0)?).file_name().unwrap_or_default().to_string_lossy(),
    "ceil" => whole(a.number(0)?.ceil()),
    "chomp" => a.text(0)?.trim_end_matches(['\r', '\n']),
    "coalesce" => a.0.iter().find(|value| !value.is_null() && **value != "").ok_or("all are null or empty")?,
    "compact" => a.list(0)?.into_iter().filter(|value| !value.is_null() && *value != "").collect::<Vec<_>>(),
    "concat" => (0..a.0.len()).map(|index| a.list(index)).collect::<Outcome<Vec<_>>>()?.concat(),
    "contains" => a.list(0)?.contains(a.any(1)?),
    "dirname" => Path::new(&a.text(0)?).parent().map_or("/".into(), |dir| if dir == "" { ".".into() } else { dir.to_string_lossy() }),
    "distinct" => distinct(a.list(0)?),
    "element" => a.list(0)?.swap_remove((a.number(1)? as i64).checked_rem_euclid(a.list(0)?.len() as i64).ok_or("the list is empty")? as usize),
    "endswith" => a.text(0)?.ends_with(&a.text(1)?),
    "file" => a.file()?,
    "fileexists" => Path::new(&a.text(0)?).is_file(),
    "flatten" => flatten(a.list(0)?),
    "floor" => whole(a.number(0)?.floor()),
    "format" => format(a)?,
    "indent" => a.text(1)?.replace('\n', &format!("\n{}", " ".repeat((a.number(0)? as u8).into()))),
    "join" => a.texts(1)?.join(&a.text(0)?),
    "jsondecode" => serde_json::from_str::<Value>(&a.text(0)?).map_err(|error| error.to_string())?,
    "jsonencode" => { let mut value = a.any(0)?.clone(); value.sort_all_objects(); value.to_string() },
    "keys" => a.map(0)?.keys().collect::<Vec<_>>(),
    "length" => a.list(0).map(|list| list.len()).or_else(|_| a.map(0).map(|map| map.len())).or_else(|_| a.text(0).map(|text| text.chars().count()))?,
    "lookup" => a.map(0)?.get(&a.text(1)?).or(a.0.get(2)).ok_or("the map has no such key")?,
    "lower" => a.text(0)?.to_lowercase(),
    "max" => whole(a.numbers()?.into_iter().fold(f64::MIN, f64::max)),
    "merge" => (0..a.0.len()).filter(|index| !a.0[*index].is_null()).map(|index| a.map(index)).collect::<Outcome<Vec<_>>>()?.into_iter().flatten().collect::<Map<_, _>>(),
    "min" => whole(a.numbers()?.into_iter().fold(f64::MAX, f64::min)),
    "range" => range(a)?,
    "replace" => match a.text(1)? {
        pattern if pattern.len() > 2 && pattern.starts_with('/') && pattern.ends_with('/') => Err("the embedded engine has no regular expressions")?,
        pattern => a.text(0)?.replace(&pattern, &a.text(2)?),
    },
    "reverse" => a.list(0)?.into_iter().rev().collect::<Vec<_>>(),
    "sensitive" => a.any(0)?,
    "sha256" => HEXLOWER.encode(&outrigger_identity::sha256(a.text(0)?.as_bytes())),
    "sort" => { let mut texts = a.texts(0)?; texts.sort(); texts },
    "split" => a.text(1)?.split(&a.text(0)?).collect::<Vec<_>>(),
    "startswith" => a.text(0)?.starts_with(&a.text(1)?),
    "substr" => substr(a)?,
    "templatefile" => template_file(a)?,
    "tobool" => a.text(0)?.parse::<bool>().map_err(|_| "it is not true or false")?,
    "tolist" => a.list(0)?,
    "tomap" => a.map(0)?,
    "tonumber" => whole(a.number(0)?),
    "toset" => set(a.list(0)?),
    "tostring" => a.text(0)?,
    "trim" => { let cut = a.text(1)?; a.text(0)?.trim_matches(|letter| cut.contains(letter)).to_owned() },
    "trimprefix" => a.text(0)?.strip_prefix(&a.text(1)?).unwrap_or(&a.text(0)?),
    "trimspace" => a.text(0)?.trim(),
    "trimsuffix" => a.text(0)?.strip_suffix(&a.text(1)?).unwrap_or(&a.text(0)?),
    "upper" => a.text(0)?.to_uppercase(),
    "values" => a.map(0)?.values().collect::<Vec<_>>(),
    "zipmap" => a.texts(0)?.into_iter().zip(a.list(1)?).collect::<Map<_, _>>(),
}

pub fn context(is_wanted: impl Fn(&str) -> bool) -> Context<'static> {
    let mut context = Context::new();
    for (name, function) in ALL.iter().filter(|(name, _)| is_wanted(name)) {
        context.declare_func(*name, FuncDef::builder().variadic_param(ParamType::Any).build(*function));
    }
    context
}
