//! Sends `tracing` events to stderr, as `-v` and `ORCH_LOG` select them.

use std::env;

use diagnostic::UsageError;
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::live::LogWriter;

/// The variable that holds the filter, such as `debug` or `engine::runner=debug,store=trace`.
const FILTER_VARIABLE: &str = "ORCH_LOG";

/// The crates that `-v` applies to, by the start of their names. Dependencies stay at warnings.
const OWN_CRATES: [&str; 13] = [
    "command",
    "cover",
    "cuda_toolkit",
    "engine",
    "formats",
    "http_client",
    "launch",
    "nn",
    "orch",
    "results",
    "store",
    "sweeps",
    "wandb",
];

/// Installs the global subscriber. `verbosity` counts the `-v` flags, which override `ORCH_LOG`.
///
/// # Safety
///
/// No other thread may be running. `-v` is written to the environment, from which runners, workers
/// and a detached sweep inherit it.
pub unsafe fn init(verbosity: u8) -> Result<(), UsageError> {
    if let Some(filter) = verbose_filter(verbosity) {
        // SAFETY: the caller guarantees that no other thread reads the environment.
        unsafe { env::set_var(FILTER_VARIABLE, filter.to_string()) };
    }
    let filter = env::var(FILTER_VARIABLE).unwrap_or_default();
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| LogWriter)
        .with_ansi(false)
        .log_internal_errors(false);
    let layer = if filter.is_empty() {
        layer.without_time().with_target(false).boxed()
    } else {
        layer.boxed()
    };
    let subscriber = tracing_subscriber::registry()
        .with(layer)
        .with(parse_filter(&filter)?);
    // `SubscriberInitExt::init` would also forward the `log` crate's records in some builds, such as
    // sled's errors about an index that orch then rebuilds.
    tracing::subscriber::set_global_default(subscriber).expect("logging is initialised once");
    Ok(())
}

/// The filter for this many `-v` flags, or `None` if there are none.
fn verbose_filter(verbosity: u8) -> Option<Targets> {
    let level = match verbosity {
        0 => return None,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    Some(OWN_CRATES.into_iter().map(|name| (name, level)).collect())
}

/// Parses the value of `ORCH_LOG`. Targets that it does not mention show their warnings.
fn parse_filter(text: &str) -> Result<Targets, UsageError> {
    let mut filter = Targets::new();
    if !text.is_empty() {
        filter = text.parse().map_err(|error| {
            UsageError::new(format!("bad filter `{text}` in {FILTER_VARIABLE}: {error}")).hint(
                "write a level such as `debug`, or targets such as `engine=debug,store=trace`",
            )
        })?;
    }
    if filter.default_level().is_none() {
        filter = filter.with_default(Level::WARN);
    }
    Ok(filter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_are_shown_unless_the_filter_turns_them_off() {
        let shows_warnings = |text| {
            parse_filter(text)
                .unwrap()
                .would_enable("store", &Level::WARN)
        };
        assert!(shows_warnings(""));
        assert!(shows_warnings("engine=debug"));
        assert!(!shows_warnings("off"));
    }

    #[test]
    fn a_child_process_reads_back_the_filter_of_the_flag() {
        let filter = parse_filter(&verbose_filter(1).unwrap().to_string()).unwrap();
        assert!(filter.would_enable("engine::runner", &Level::DEBUG));
        assert!(!filter.would_enable("engine::runner", &Level::TRACE));
        assert!(!filter.would_enable("tokio", &Level::DEBUG));
    }
}
