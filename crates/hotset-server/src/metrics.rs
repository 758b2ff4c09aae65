//! What Prometheus reads.

use std::{fmt, time::Duration};

use axum::http::StatusCode;
use hotset::Load;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

pub(crate) struct Metrics {
    requests: Family<[(&'static str, u16); 1], Counter>,
    response_seconds: Histogram,
    pub prompt_tokens: Counter,
    pub generated_tokens: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            requests: Family::default(),
            response_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 10)),
            prompt_tokens: Counter::default(),
            generated_tokens: Counter::default(),
        }
    }

    pub fn count_request(&self, status: StatusCode, time: Duration) {
        self.requests.get_or_create(&[("status", status.as_u16())]).inc();
        self.response_seconds.observe(time.as_secs_f64());
    }

    pub fn render(&self, load: Load) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::with_prefix("hotset"), String::new());
        registry.register("requests", "Requests, by status", self.requests.clone());
        registry.register(
            "response_seconds",
            "Time to an answer, or to the start of a stream",
            self.response_seconds.clone(),
        );
        registry.register("prompt_tokens", "Tokens in prompts", self.prompt_tokens.clone());
        registry.register("generated_tokens", "Tokens in answers", self.generated_tokens.clone());
        registry.register(
            "reused_tokens",
            "Tokens in prompts that were not computed again",
            ConstCounter::new(load.reused_tokens),
        );
        for (name, help, value) in [
            ("sequences_running", "Sequences that share the passes", load.running),
            ("sequences_waiting", "Sequences that wait for a place or for memory", load.waiting),
            (
                "kv_cache_bytes",
                "Memory of the KV caches, those kept for reuse included",
                load.kv_bytes,
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        encode(&mut text, &registry).map(|()| text)
    }
}
