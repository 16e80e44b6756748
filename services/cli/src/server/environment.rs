//! `environment` in a server's directory. It is read as systemd reads it, so that it means the same under any init.

use std::{env, io, iter::Peekable, path::Path, str::Chars};

use outrigger_identity::files;

use crate::output::note;

pub const FILE: &str = "environment";

/// Takes what follows a `=`, with the end of its line. Quotes count only at its start, or right after others.
fn take_value(text: &mut Peekable<Chars<'_>>) -> String {
    let mut value = String::new();
    loop {
        while text.next_if(|letter| matches!(letter, ' ' | '\t' | '\r')).is_some() {}
        let Some(quote) = text.next_if(|letter| matches!(letter, '"' | '\'')) else { break };
        while let Some(letter) = text.next().filter(|letter| *letter != quote) {
            let is_escape = quote == '"' && letter == '\\';
            match text.next_if(|next| is_escape && "\"\\`$\n".contains(*next)) {
                Some('\n') => {}
                escaped => value.push(escaped.unwrap_or(letter)),
            }
        }
    }
    let mut end = value.len();
    while let Some(letter) = text.next().filter(|letter| *letter != '\n') {
        value.extend(if letter == '\\' { text.next().filter(|next| *next != '\n') } else { Some(letter) });
        if !letter.is_ascii_whitespace() {
            end = value.len();
        }
    }
    value.truncate(end);
    value
}

/// Each name with its value, or the number of a line that is no assignment.
fn parse(whole: &str) -> Vec<Result<(String, String), usize>> {
    let (mut text, mut found) = (whole.chars().peekable(), Vec::new());
    loop {
        while text.next_if(char::is_ascii_whitespace).is_some() {}
        let Some(first) = text.peek().copied() else { return found };
        if matches!(first, '#' | ';') {
            while text.next_if(|letter| *letter != '\n').is_some() {}
            continue;
        }
        let at_start = text.clone();
        let name: String = std::iter::from_fn(|| text.next_if(|letter| !matches!(letter, '=' | '\n'))).collect();
        let name = name.trim_end();
        let is_name = (first.is_ascii_alphabetic() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        let value = text.next_if_eq(&'=').map(|_| take_value(&mut text));
        found.push(match value {
            Some(value) if is_name && !value.contains('\0') => Ok((name.to_owned(), value)),
            _ => Err(whole.matches('\n').count() - at_start.filter(|letter| *letter == '\n').count() + 1),
        });
    }
}

/// Gives this process, and so its children, the file's variables that it lacks. It must have no other thread yet.
#[allow(unsafe_code)]
pub fn load(dir: &Path) -> io::Result<()> {
    let file = dir.join(FILE);
    let text = match files::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        text => text?,
    };
    // Of two lines for one name, the last counts.
    for assignment in parse(&text).into_iter().rev() {
        match assignment {
            Ok((name, value)) if env::var_os(&name).is_none() => {
                // SAFETY: there is no other thread that could read the environment.
                unsafe { env::set_var(name, value) };
            }
            Ok(_) => {}
            // The line itself may hold a password.
            Err(line) => note(format_args!("warning: {}:{line} is ignored; write it as NAME=VALUE", file.display())),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_means_what_it_does_to_systemd() {
        for (text, value) in [
            ("A=b", "b"),
            ("# it's=1\n; x\n\n  A = b c \r\n", "b c"),
            ("A=\n", ""),
            (r#"A="a \"b\" \\ \$c \d ""#, r#"a "b" \ $c \d "#),
            (r"A='a\b=$c'", r"a\b=$c"),
            ("A=it's#b", "it's#b"),
            ("A=a\\\nb\n", "ab"),
            ("A=\"a\nb\"\n", "a\nb"),
        ] {
            assert_eq!(super::parse(text), [Ok(("A".to_owned(), value.to_owned()))], "{text}");
        }
        let good = Ok(("B".to_owned(), "2".to_owned()));
        assert_eq!(super::parse("export A=1\nB=2\n\nword\n=3\nC=\0"), [Err(1), good, Err(4), Err(5), Err(6)]);
    }
}
