//! Keys and certificates that follow their files.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use outrigger_identity::files;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Lifecycle, config};

/// Files are compared by content, which also follows the swapped symlinks of a Kubernetes Secret.
const POLL: Duration = Duration::from_secs(1);

/// A value made from files, and made again when they change. A bad change keeps the last good value.
pub struct Reloading<T>(watch::Receiver<Arc<T>>);

impl<T> Clone for Reloading<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Reloading<T> {
    /// Fails if the files are bad now. `name` is the setting, under which `/readyz` shows the generation.
    pub fn load<const N: usize, E: Into<anyhow::Error>>(
        lifecycle: &Lifecycle,
        name: &'static str,
        sources: [&config::File; N],
        make: impl Fn(&[String; N]) -> Result<T, E> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let paths = sources.map(config::File::relative);
        let what = match &paths[..] {
            [path] if path.exists() => format!("{name} ({})", path.display()),
            _ => name.to_owned(),
        };
        Self::of(lifecycle, name, move || read_all(&paths), move |texts| make(texts).map_err(Into::into)).context(what)
    }

    pub(crate) fn of<Texts: PartialEq + Send + 'static>(
        lifecycle: &Lifecycle,
        name: &'static str,
        read: impl Fn() -> io::Result<Texts> + Send + 'static,
        make: impl Fn(&Texts) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let read = move || read().map_err(|error| error.to_string());
        let make =
            move |texts: &Result<Texts, String>| make(texts.as_ref().map_err(|error| anyhow::anyhow!(error.clone()))?);
        let mut texts = read();
        let (values, current) = watch::channel(Arc::new(make(&texts)?));

        let state = Arc::new(Mutex::new("generation 1".to_owned()));
        lifecycle.witness({
            let state = state.clone();
            move |evidence| _ = evidence.insert(name.into(), state.lock().clone())
        });
        lifecycle.tasks.spawn_loop(name, async move {
            let mut generation = 1;
            loop {
                tokio::time::sleep(POLL).await;
                let now = read();
                if now == texts {
                    continue;
                }
                texts = now;
                *state.lock() = match make(&texts) {
                    Ok(value) => {
                        generation += 1;
                        values.send_replace(Arc::new(value));
                        tracing::info!(generation, "reloaded {name}");
                        format!("generation {generation}")
                    }
                    Err(error) => {
                        tracing::error!(generation, "kept the old {name}, since the new file is bad: {error:#}");
                        format!("generation {generation}, kept since the new file is bad: {error:#}")
                    }
                };
            }
        });
        Ok(Self(current))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// A handle that waits only for generations after the present one.
    pub fn at_present(&self) -> Self {
        let mut current = self.0.clone();
        current.mark_unchanged();
        Self(current)
    }

    /// Waits for a generation that this handle has not waited for.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

fn read_all<const N: usize>(paths: &[PathBuf; N]) -> io::Result<[String; N]> {
    let mut texts = [const { String::new() }; N];
    for (text, path) in texts.iter_mut().zip(paths) {
        *text = files::read(path)?;
    }
    Ok(texts)
}
