//! `context`, and where contexts are kept.
//!
//! The CLI's config is the current context. Each context is a file like it, in a folder beside it.

use std::{env, fs, path::PathBuf};

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use outrigger_agent::parse_name;
use outrigger_client::{Client, Config, Token};
use outrigger_identity::files;
use serde_json::json;

use crate::output::{Output, listing, note, print};

/// Lists the servers and tokens that `login` has saved, and switches between them.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger context use shop")]
pub enum Context {
    /// Lists the contexts, and marks the current one.
    #[command(after_help = "Example:\n  outrigger context list")]
    List {
        #[command(flatten)]
        output: Output,
    },
    /// Makes a context the current one.
    #[command(after_help = "Example:\n  outrigger context use shop")]
    Use {
        /// As `list` shows it.
        #[arg(value_parser = parse_name)]
        name: String,
    },
    /// Forgets a context that is not the current one. Its token is not revoked.
    #[command(after_help = "Example:\n  outrigger context delete shop")]
    Delete {
        /// As `list` shows it.
        #[arg(value_parser = parse_name)]
        name: String,
    },
}

pub struct Contexts {
    /// The CLI's config.
    pub current: PathBuf,
}

impl Contexts {
    pub fn find() -> Self {
        let named = env::var_os("OUTRIGGER_CONFIG").filter(|path| !path.is_empty());
        Self { current: named.map_or_else(Config::user_path, PathBuf::from) }
    }

    fn dir(&self) -> PathBuf {
        self.current.with_extension("contexts")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir().join(format!("{name}.toml"))
    }

    pub fn read(&self, name: &str) -> anyhow::Result<Config> {
        ensure!(self.path(name).exists(), "there is no context named {name}; `outrigger context list` shows them");
        Ok(Config::read(self.path(name))?)
    }

    fn all(&self) -> anyhow::Result<Vec<(String, Config)>> {
        let paths = fs::read_dir(self.dir()).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut names: Vec<_> =
            paths.filter_map(|name| Some(name.to_str()?.strip_suffix(".toml")?.to_owned())).collect();
        names.sort();
        names.into_iter().map(|name| Ok((name.clone(), self.read(&name)?))).collect()
    }

    fn read_current(&self) -> anyhow::Result<Option<Config>> {
        let is_there = self.current.metadata().is_ok_and(|file| file.len() > 0);
        Ok(is_there.then(|| Config::read(&self.current)).transpose()?)
    }

    /// Saves a login, and gives its name. With none given, it takes the place of no other but an earlier sign-in.
    pub fn save(&self, config: &Config, name: Option<&str>, token: Option<&Token>) -> anyhow::Result<String> {
        let known = self.all()?.into_iter().find(|(_, known)| known.is_same_login(config)).map(|(name, _)| name);
        let name = name.map(str::to_owned).or(known).unwrap_or_else(|| {
            let (project, role) = token.map_or(("previous", "login"), |token| (&token.project, &token.role));
            let is_sign_in = token.is_some_and(|token| token.sign_in);
            let role = if is_sign_in {
                "sign-in"
            } else if role.is_empty() || role.len() > 10 {
                "token"
            } else {
                role
            };
            // A sign-in lasts for hours, so the next one takes its place.
            let is_free = |name: &str| {
                let is_earlier =
                    is_sign_in && self.read(name).is_ok_and(|it| it.endpoints.control == config.endpoints.control);
                is_earlier || !self.path(name).exists()
            };
            let short = project[..project.len().min(48)].trim_end_matches('-');
            let numbered = (2..).map(|number| format!("{short}-{role}-{number}"));
            let mut names =
                [project.to_owned(), format!("{short}-{role}")].into_iter().skip(is_sign_in.into()).chain(numbered);
            names.find(|name| parse_name(name).is_ok() && is_free(name)).unwrap_or_default()
        });
        files::create_private_dir(&self.dir())?;
        config.write(self.path(&name))?;
        Ok(name)
    }

    /// A config that was written by hand, or by `init`, may hold a token that is nowhere else.
    pub async fn keep_current(&self) -> anyhow::Result<()> {
        let unreadable = || "the present config would be lost; mend it, or remove it";
        let Some(current) = self.read_current().with_context(unreadable)? else { return Ok(()) };
        if self.all()?.iter().any(|(_, known)| known.is_same_login(&current)) {
            return Ok(());
        }
        let ask = async { Client::new(current.clone()).ok()?.who_am_i().await.ok() };
        let identity = tokio::time::timeout(std::time::Duration::from_secs(3), ask).await.ok().flatten();
        let name = self.save(&current, None, identity.as_ref().map(|identity| &identity.token))?;
        note(format_args!("The present config is kept, as context {name}."));
        Ok(())
    }
}

impl Context {
    pub async fn execute(self) -> anyhow::Result<()> {
        let contexts = Contexts::find();
        match self {
            Self::List { output } => {
                let (all, current) = (contexts.all()?, contexts.read_current()?);
                let is_current =
                    |config: &Config| current.as_ref().is_some_and(|current| current.is_same_login(config));
                let item = |(name, config): &(String, Config)| json!({"name": name, "server": config.endpoints.web, "current": is_current(config)});
                let row = |(name, config): &(String, Config)| {
                    [name.clone(), config.endpoints.web.clone(), if is_current(config) { "*" } else { "" }.into()]
                };
                output.print(&json!({"items": all.iter().map(item).collect::<Vec<_>>()}), || {
                    listing("contexts", "NAME SERVER CURRENT", all.iter().map(row))
                })
            }
            Self::Use { name } => {
                let config = contexts.read(&name)?;
                contexts.keep_current().await?;
                config.write(&contexts.current)?;
                Ok(print(format!("context/{name} is current\n"))?)
            }
            Self::Delete { name } => {
                let (config, current) = (contexts.read(&name)?, contexts.read_current()?);
                ensure!(
                    !current.is_some_and(|it| it.is_same_login(&config)),
                    "context {name} is current; use another first"
                );
                fs::remove_file(contexts.path(&name))?;
                Ok(print(format!("context/{name} deleted\n"))?)
            }
        }
    }
}
