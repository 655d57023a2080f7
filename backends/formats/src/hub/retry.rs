//! When to retry a request to the Hugging Face Hub, by the rules of `huggingface_hub`.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode};

const MAX_RETRIES: u32 = 5;
const MAX_BACKOFF_SECONDS: u64 = 8;
/// The hub counts requests in windows of five minutes. A longer wait is reported as an error.
const MAX_WAIT: Duration = Duration::from_secs(600);
const TRANSIENT_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

/// How long to wait before repeating a request that has already been repeated `retries` times.
/// `None` if the response is final.
pub(super) fn delay(status: StatusCode, headers: &HeaderMap, retries: u32) -> Option<Duration> {
    if retries >= MAX_RETRIES || !TRANSIENT_STATUSES.contains(&status.as_u16()) {
        return None;
    }
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = header("ratelimit")
        .and_then(seconds_until_reset)
        .or_else(|| header("retry-after")?.trim().parse().ok())
        .unwrap_or(MAX_BACKOFF_SECONDS.min(1 << retries));
    Some(Duration::from_secs(seconds)).filter(|delay| *delay <= MAX_WAIT)
}

/// Reads a header such as `"resolvers";r=0;t=55`: no request remains for 55 seconds.
fn seconds_until_reset(rate_limit: &str) -> Option<u64> {
    let field = |name: &str| {
        let mut fields = rate_limit
            .split(';')
            .filter_map(|field| field.split_once('='));
        let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
        value.trim().parse::<u64>().ok()
    };
    if field("r")? > 0 {
        return None;
    }
    // The hub rounds the time down, so wait a second longer.
    Some(field("t")?.saturating_add(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transient_status_waits_as_long_as_the_hub_asks() {
        for (status, header, retries, wanted) in [
            (429, ("ratelimit", "\"resolvers\";r=0;t=55"), 0, Some(56)),
            (503, ("ratelimit", "\"resolvers\";r=9;t=55"), 0, Some(1)),
            (429, ("retry-after", "7"), 0, Some(7)),
            (429, ("retry-after", "86400"), 0, None),
            (408, ("server", "hub"), 2, Some(4)),
            (502, ("server", "hub"), 4, Some(8)),
            (429, ("server", "hub"), 5, None),
            (403, ("retry-after", "1"), 0, None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(header.0, header.1.parse().unwrap());
            let found = delay(StatusCode::from_u16(status).unwrap(), &headers, retries);
            assert_eq!(
                found,
                wanted.map(Duration::from_secs),
                "{status} {header:?}"
            );
        }
    }
}
