//! Reading a crontab as Debian's cron does.

use std::collections::BTreeMap;

const BLANKS: [char; 2] = [' ', '\t'];

#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    Variable(&'a str, &'a str),
    Entry(Entry<'a>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub rule: String,
    pub user: Option<&'a str>,
    /// With its `%` and its escapes as they were written.
    pub command: &'a str,
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

/// A line is a variable if one word stands before its first `=`. Nothing in the value is expanded.
fn variable(line: &str) -> Option<Line<'_>> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim_end_matches(BLANKS);
    let is_one_word = !name.is_empty() && (unquoted(name) != name || !name.contains(BLANKS));
    is_one_word.then(|| Line::Variable(unquoted(name), unquoted(value.trim_matches(BLANKS))))
}

fn entry(line: &str, has_user: bool) -> Result<Line<'_>, String> {
    let mut rest = line;
    let mut word = || {
        let (word, after) = rest.split_once(BLANKS)?;
        rest = after.trim_start_matches(BLANKS);
        Some(word).filter(|_| !rest.is_empty())
    };
    let lacking =
        || format!("it is neither NAME=VALUE, nor five fields{} and a command", if has_user { ", a user" } else { "" });
    let fields = (0..if line.starts_with('@') { 1 } else { 5 })
        .map(|_| word())
        .collect::<Option<Vec<_>>>()
        .ok_or_else(lacking)?;
    let user = has_user.then(|| word().ok_or_else(lacking)).transpose()?;
    Ok(Line::Entry(Entry { rule: fields.join(" "), user, command: rest }))
}

/// Each line that is no comment and not blank, with its number.
pub fn read(text: &str, has_users: bool) -> impl Iterator<Item = (usize, Result<Line<'_>, String>)> {
    let lines = (1..).zip(text.lines().map(|line| line.trim_matches(BLANKS)));
    lines.filter(|(_, line)| !line.is_empty() && (!line.starts_with('#') || line.contains('\r'))).map(
        move |(number, line)| {
            let is_text = !line.contains([char::REPLACEMENT_CHARACTER, '\0', '\r']);
            let read = || variable(line).map_or_else(|| entry(line, has_users), Ok);
            (
                number,
                if is_text { read() } else { Err("it is not a line of UTF-8 text that ends in LF or CRLF".into()) },
            )
        },
    )
}

/// The command up to its first `%`, and what follows as its input, in which each other `%` ends a line.
fn split_input(text: &str) -> (String, Option<String>) {
    let (mut command, mut input, mut letters) = (String::new(), None::<String>, text.chars().peekable());
    while let Some(letter) = letters.next() {
        let escaped = letters.next_if(|next| letter == '\\' && ['%', '\\'].contains(next));
        match (&mut input, letter, escaped) {
            (None, '%', _) => input = Some(String::new()),
            (None, ..) => command.push(escaped.unwrap_or(letter)),
            (Some(input), _, Some('\\')) => input.push_str("\\\\"),
            (Some(input), '%', _) => input.push('\n'),
            (Some(input), ..) => input.push(escaped.unwrap_or(letter)),
        }
    }
    (
        command,
        input.filter(|input| !input.is_empty()).map(|input| if input.ends_with('\n') { input } else { input + "\n" }),
    )
}

impl Entry<'_> {
    /// The first word that looks like the program that does its work.
    pub fn program(&self) -> Option<String> {
        let is_preamble = |word: &&str| {
            word.contains('=') || word.starts_with('-') || ["{", "(", "then", "nice", "exec"].contains(word)
        };
        let command = split_input(self.command).0;
        let mut firsts =
            command.split([';', '&', '|']).filter_map(|part| part.split_whitespace().find(|word| !is_preamble(word)));
        firsts.find(|word| !["cd", "test", "[", "if", "command", "sleep"].contains(word)).map(str::to_owned)
    }

    /// Whether a `%` that is not escaped ends its command.
    pub fn is_cut(&self) -> bool {
        self.command.replace(r"\\", "").replace(r"\%", "").contains('%')
    }

    /// What cron would start for it.
    pub fn argv(&self, variables: &BTreeMap<&str, &str>) -> Vec<String> {
        let ((command, input), shell) = (split_input(self.command), variables.get("SHELL").unwrap_or(&"/bin/sh"));
        let feed = input.map(|input| ["/bin/sh", "-c", r#"printf %s "$0" | "$@""#, &input].map(str::to_owned));
        feed.into_iter().flatten().chain([shell, "-c", &command].map(str::to_owned)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn only_one_word_before_an_equals_sign_makes_a_variable() {
        let entry = |rule: &str, user, command| Ok(Line::Entry(Entry { rule: rule.into(), user, command }));
        for (line, has_users, expected) in [
            ("A = 'b c ' ", false, Ok(Line::Variable("A", "b c "))),
            ("A=$HOME/b # c", false, Ok(Line::Variable("A", "$HOME/b # c"))),
            ("MAILTO=\"\"", false, Ok(Line::Variable("MAILTO", ""))),
            ("30 3\t* * 0  root\tMODE=1 scrub  -a", true, entry("30 3 * * 0", Some("root"), "MODE=1 scrub  -a")),
            ("@daily A=b c", false, entry("@daily", None, "A=b c")),
            ("* * * * * root ", true, Err("it is neither NAME=VALUE, nor five fields, a user and a command".into())),
        ] {
            assert_eq!(read(line, has_users).collect::<Vec<_>>(), [(1, expected)], "{line}");
        }
    }

    #[test]
    fn lines_that_only_cr_ends_are_not_taken_for_one_comment() {
        assert!(matches!(read("# a\r@daily b\r", false).next(), Some((1, Err(_)))));
    }

    #[test]
    fn an_entry_is_named_for_what_it_does() {
        let command = r"if [ -x a ] && [ $(date +\%d) -le 7 ]; then A=b nice -n10 /sbin/check --all; fi";
        assert_eq!(Entry { rule: String::new(), user: None, command }.program().unwrap(), "/sbin/check");
    }

    #[test]
    fn a_percent_sign_starts_the_input_unless_it_is_escaped() {
        for (text, command, input) in [
            (r"date +\%d", "date +%d", None),
            (r"mail a%Hi,%%50\% off\n", "mail a", Some("Hi,\n\n50% off\\n\n")),
            (r"echo \\%a%", r"echo \", Some("a\n")),
            (r"find -exec a {} \;%", r"find -exec a {} \;", None),
        ] {
            assert_eq!(split_input(text), (command.to_owned(), input.map(str::to_owned)), "{text}");
        }
    }

    #[test]
    fn only_a_percent_sign_that_is_not_escaped_cuts_a_command() {
        for (command, is_cut) in
            [("date +%F", true), ("echo 5%", true), (r"a \\%b", true), (r"date +\%F", false), (r"a \\\%b", false)]
        {
            assert_eq!(Entry { rule: String::new(), user: None, command }.is_cut(), is_cut, "{command}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_line_is_dropped_and_saving_it_another_way_changes_nothing(lines in prop::collection::vec("[a*@=%'\\\\ \t#é]{0,24}", 0..8), has_users: bool) {
            let (clean, saved) = (lines.join("\n"), format!("{} \r\n", lines.join("\t\r\n")));
            let found: Vec<_> = read(&clean, has_users).collect();
            prop_assert_eq!(found.len(), lines.iter().filter(|line| line.trim().starts_with(|first| first != '#')).count());
            prop_assert_eq!(found, read(&saved, has_users).collect::<Vec<_>>());
        }

        #[test]
        fn an_escaped_command_comes_back_as_it_was(command in "[a%\\\\ ]{0,12}") {
            prop_assert_eq!(split_input(&command.replace('\\', r"\\").replace('%', r"\%")), (command, None));
        }
    }
}
