//! One process's part in a trace. Between processes a trace travels as a W3C `traceparent`.

use std::{
    collections::HashMap,
    fmt::Display,
    sync::atomic::{AtomicBool, Ordering},
};

use http::HeaderMap;
use opentelemetry::{
    Context,
    context::FutureExt,
    propagation::TextMapPropagator,
    trace::{Status, TraceContextExt},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

const TRACEPARENT: &str = "traceparent";

pub(crate) static EXPORTING: AtomicBool = AtomicBool::new(false);

/// Whether this process sends spans anywhere.
pub fn is_exporting() -> bool {
    EXPORTING.load(Ordering::Relaxed)
}

/// The `traceparent` of a request, or nothing.
pub fn parent_in(headers: &HeaderMap) -> &str {
    headers.get(TRACEPARENT).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Begins a [`TraceStep`] under a `traceparent`, or a new trace if that is empty or malformed. The rest is as for a span.
#[macro_export]
macro_rules! step {
    ($parent:expr, $($span:tt)+) => {
        $crate::TraceStep::new($parent, || $crate::tracing::info_span!(parent: None, $($span)+))
    };
}

/// It ends when it is dropped. A process that exports nothing still passes its parent on, and logs its trace id.
#[derive(Clone)]
pub struct TraceStep {
    span: Span,
    context: Context,
}

impl TraceStep {
    #[doc(hidden)]
    pub fn new(parent: &str, span: impl FnOnce() -> Span) -> Self {
        let mut context = Context::new();
        if !parent.is_empty() {
            let carrier = HashMap::from([(TRACEPARENT.to_owned(), parent.to_owned())]);
            context = TraceContextPropagator::new().extract_with_context(&context, &carrier);
        }
        if !is_exporting() {
            return Self { span: Span::none(), context };
        }
        let span = span();
        let _ = span.set_parent(context);
        Self { context: Context::new().with_remote_span_context(span.context().span().span_context().clone()), span }
    }

    /// For the steps that follow from this one. Empty if it is in no trace.
    pub fn traceparent(&self) -> String {
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.context, &mut carrier);
        carrier.remove(TRACEPARENT).unwrap_or_default()
    }

    /// Makes a request that is passed on follow from this step. With no span, the request keeps what it had.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if !self.span.is_none()
            && let Ok(own) = self.traceparent().parse()
        {
            headers.insert(TRACEPARENT, own);
        }
    }

    /// Has what `work` logs belong to the step.
    pub fn over<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        work.instrument(self.span.clone()).with_context(self.context.clone())
    }

    pub fn set<V: Into<opentelemetry::Value>>(&self, key: &'static str, value: impl FnOnce() -> V) {
        if !self.span.is_none() {
            self.span.set_attribute(key, value());
        }
    }

    pub fn fail(&self, why: impl Display) {
        if !self.span.is_none() {
            self.span.set_status(Status::error(why.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_well_formed_parent_is_passed_on() {
        let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(step!(parent, "a").traceparent(), parent);
        for wrong in ["", "'; DROP TABLE runs", &parent.replace("b7ad6b7169203331", &"0".repeat(16))] {
            assert_eq!(step!(wrong, "a").traceparent(), "", "{wrong}");
        }
    }
}
