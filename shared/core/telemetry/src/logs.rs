//! Logs, on stderr.

use std::{
    fmt,
    io::{IsTerminal, stderr},
};

use anyhow::Context as _;
use opentelemetry::{Context, trace::TraceContextExt};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    Layer,
    filter::{FilterExt, Targets, filter_fn},
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Log {
    /// A level, or several as in `info,outrigger_db=debug`.
    pub level: String,
    /// `text` by default, or `json`.
    pub format: LogFormat,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: "info".into(), format: LogFormat::Text }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Log {
    pub(crate) fn layer<S>(&self) -> anyhow::Result<Box<dyn Layer<S> + Send + Sync>>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let levels: Targets = self.level.parse().context("the log's level")?;
        // Spans are for the collector. In a line of the log their fields would only be noise.
        // Without a hint on both sides there is none at all, and every span of a library is made only to be dropped.
        let filter = levels.and(filter_fn(|metadata| metadata.is_event()).with_max_level_hint(Level::TRACE));
        let layer = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
        Ok(match self.format {
            LogFormat::Text => layer.with_ansi(stderr().is_terminal()).with_filter(filter).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).map_event_format(WithTrace).with_filter(filter).boxed(),
        })
    }
}

/// Adds `trace_id` and `span_id` to a line of JSON.
struct WithTrace<F>(F);

impl<S, N, F> FormatEvent<S, N> for WithTrace<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let span = Context::map_current(|current| current.span().span_context().clone());
        if !span.is_valid() {
            return self.0.format_event(context, out, event);
        }
        let mut line = String::new();
        self.0.format_event(context, Writer::new(&mut line), event)?;
        let fields = line.trim_end().strip_suffix('}').ok_or(fmt::Error)?;
        writeln!(out, r#"{fields},"trace_id":"{}","span_id":"{}"}}"#, span.trace_id(), span.span_id())
    }
}

#[cfg(test)]
mod tests {
    use tracing::level_filters::LevelFilter;
    use tracing_subscriber::Registry;

    use super::*;

    #[test]
    fn what_is_below_the_level_is_never_made() {
        let hint =
            |level: &str| Log { level: level.into(), ..Log::default() }.layer::<Registry>().unwrap().max_level_hint();
        assert_eq!(hint("info"), Some(LevelFilter::INFO));
        assert_eq!(hint("warn,outrigger_db=debug"), Some(LevelFilter::DEBUG));
    }
}
