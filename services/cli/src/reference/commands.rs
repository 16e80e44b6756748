//! Every command, with its arguments.

use clap::{Arg, Command};

use super::{code, table};

fn row(argument: &Arg) -> Vec<String> {
    let value = match argument.get_value_names() {
        _ if !argument.get_action().takes_values() => None,
        Some(names) => Some(names.join(" ")),
        None => Some(argument.get_id().as_str().to_uppercase()),
    };
    let names =
        [argument.get_short().map(|short| format!("-{short},")), argument.get_long().map(|long| format!("--{long}"))];
    let mut help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    let choices: Vec<_> = argument.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
    let defaults: Vec<_> = argument.get_default_values().iter().map(|it| it.to_string_lossy().into_owned()).collect();
    let variable: Vec<_> = argument.get_env().iter().map(|name| name.to_string_lossy().into_owned()).collect();
    for (label, words) in [("one of", choices), ("default", defaults), ("variable", variable)] {
        if value.is_some() && !words.is_empty() {
            help += &format!(" [{label}: {}]", words.join(", "));
        }
    }
    vec![code(&names.into_iter().chain([value]).flatten().collect::<Vec<_>>().join(" ")), help]
}

fn section(command: &Command, path: &str) -> String {
    let mut text = format!("\n## {path}\n\n{}\n", command.get_about().unwrap_or_default());
    let rows: Vec<_> = command.get_arguments().filter(|argument| !argument.is_hide_set()).map(row).collect();
    if !rows.is_empty() {
        text += &table(&["Argument", "Means"], rows);
    }
    let examples = command.get_after_help().unwrap_or_default().to_string();
    let examples: Vec<_> = examples.lines().skip(1).map(str::trim).collect();
    text += &format!("\n```sh\n{}\n```\n", examples.join("\n"));
    let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    text + &shown.map(|command| section(command, &format!("{path} {}", command.get_name()))).collect::<String>()
}

pub fn page(command: &Command) -> String {
    section(command, command.get_name())
}
