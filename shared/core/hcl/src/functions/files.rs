//! Functions of paths and files. A file is taken byte for byte, with its BOM and its line ends.

use std::{fs, io::ErrorKind, path::Path, rc::Rc};

use crate::{
    Error, Result, Scope, Value, is_function,
    parse::{is_name, parse_template},
};

pub fn basename(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        _ if path.is_empty() => ".",
        None | Some("") => "/",
        Some(name) => name,
    }
}

pub fn dirname(path: &str) -> String {
    let (is_absolute, mut parts) = (path.starts_with('/'), Vec::new());
    for part in path.rsplit_once('/').unwrap_or_default().0.split('/').filter(|part| !["", "."].contains(part)) {
        let climbs = part == ".." && (parts.pop_if(|last| *last != "..").is_some() || is_absolute);
        parts.extend((!climbs).then_some(part));
    }
    match parts.join("/") {
        joined if is_absolute => format!("/{joined}"),
        joined if joined.is_empty() => ".".into(),
        joined => joined,
    }
}

fn path(value: &Value) -> Result<Rc<str>> {
    Some(value.text()?).filter(|path| !path.starts_with('~')).ok_or_else(|| Error::unsupported("~ in a path"))
}

pub fn read(name: &Value) -> Result<String> {
    fs::read_to_string(&*path(name)?).map_err(|error| Error::invalid(format!("cannot read the file: {error}")))
}

pub fn exists(a: &[Value]) -> Result<Value> {
    // An empty path is the module's folder.
    match fs::metadata(Path::new(".").join(&*path(&a[0])?)) {
        Ok(found) if found.is_file() => Ok(Value::Bool(true)),
        Ok(_) => Err(Error::invalid("what is there is no file")),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Value::Bool(false)),
        Err(error) => Err(Error::invalid(error.to_string())),
    }
}

pub fn template(a: &[Value]) -> Result<Value> {
    let (text, variables) = (read(&a[0])?, a[1].fields().ok_or_else(|| a[1].is_not("a map"))?);
    if !variables.keys().all(|name| is_name(name)) {
        return Err(Error::invalid("a key of the map is not a valid name"));
    }
    let fill = || {
        let template = parse_template(&text)?;
        if let Some(missing) =
            template.references().iter().find(|reference| !variables.contains_key(&reference.names[0]))
        {
            return Err(Error::invalid(format!("the map has no {}", missing.names[0])).at(missing.line));
        }
        if let Some((name, line)) =
            template.calls().into_iter().find(|(name, _)| *name == "sensitive" || !is_function(name))
        {
            return Err(Error::unsupported(format_args!("function {name} in a template file")).at(line));
        }
        let mut scope = Scope::new(variables.clone());
        scope.is_in_file = true;
        template.evaluate(&scope)
    };
    fill().map_err(|error| Error { line: 0, message: format!("in its {error}"), ..error })
}
