//! The HTTP settings that the W&B client and the hub client share: certificates and proxies.

use std::env;
use std::net::IpAddr;

use ipnet::IpNet;
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Proxy};

/// A proxy variable whose value is not a proxy's URL. The message names the variable and not the
/// value, which may contain a password.
#[derive(Debug, thiserror::Error)]
#[error("{0} must be a proxy's URL, such as http://host:3128 or socks5://host:1080")]
pub struct InvalidProxy(String);

/// The configuration of an agent for the server at `url`. The agent trusts the system's
/// certificates, uses the environment's proxy, and returns a response for every HTTP status.
pub fn config(url: &str) -> Result<ConfigBuilder<AgentScope>, InvalidProxy> {
    // The request itself reports a malformed URL.
    let url = url.parse::<Uri>().unwrap_or_default();
    let proxy = proxy_for(&url, |name| env::var(name).ok())?;
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    Ok(Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .http_status_as_error(false))
}

/// Chooses the proxy as curl and Python do: `https_proxy` or `http_proxy` by the URL's scheme, and
/// then `all_proxy`. ureq's own choice prefers `ALL_PROXY` and ignores the scheme.
fn proxy_for(
    url: &Uri,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, InvalidProxy> {
    let variable = |name: &str| {
        let mut spellings = [name.to_owned(), name.to_uppercase()].into_iter();
        spellings.find_map(|name| {
            let value = lookup(&name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    };
    let for_scheme = format!("{}_proxy", url.scheme_str().unwrap_or("https"));
    let Some((name, value)) = variable(&for_scheme).or_else(|| variable("all_proxy")) else {
        return Ok(None);
    };
    let (_, no_proxy) = variable("no_proxy").unwrap_or_default();
    let exceptions = no_proxy.split([',', ' ']).filter(|entry| !entry.is_empty());
    if exceptions.clone().any(|entry| matches_address(entry, url)) {
        return Ok(None);
    }
    let proxy = with_exceptions(&value, exceptions).map_err(|_| InvalidProxy(name))?;
    Ok(Some(proxy))
}

/// Matches the two forms of a `no_proxy` entry that ureq lacks: `host:port` and `10.0.0.0/8`.
fn matches_address(entry: &str, url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    match (entry.parse::<IpNet>(), host.parse::<IpAddr>()) {
        (Ok(network), Ok(address)) => network.contains(&address),
        _ => url.authority().is_some_and(|authority| authority == entry),
    }
}

/// The proxy at `url`, which ureq bypasses for these domains and their subdomains.
fn with_exceptions<'a>(
    url: &str,
    domains: impl Iterator<Item = &'a str>,
) -> Result<Proxy, ureq::Error> {
    let parsed = Proxy::new(url)?;
    let mut proxy = Proxy::builder(parsed.protocol())
        .host(parsed.host())
        .port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(password);
    }
    for domain in domains.map(|domain| domain.trim_start_matches('.')) {
        proxy = proxy.no_proxy(domain).no_proxy(&format!(".{domain}"));
    }
    proxy.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(url: &str, variables: &str) -> Result<Option<Proxy>, InvalidProxy> {
        let url = url.parse::<Uri>().unwrap();
        let lookup = |name: &str| {
            let mut pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
            Some(pairs.find(|(key, _)| *key == name)?.1.to_owned())
        };
        Ok(proxy_for(&url, lookup)?.filter(|proxy| !proxy.is_no_proxy(&url)))
    }

    #[test]
    fn the_proxy_is_chosen_as_curl_chooses_it() {
        let both = "ALL_PROXY=socks5://all:1;https_proxy=http://secure:2";
        for (url, variables, wanted) in [
            ("https://a.test", both, Some("secure")),
            ("http://a.test", both, Some("all")),
            ("https://a.test", "http_proxy=plain:1", None),
            ("https://a.test", "https_proxy=;HTTPS_PROXY=b:1", Some("b")),
            ("http://a.test", "HTTP_PROXY=b:1;http_proxy=c:1", Some("c")),
        ] {
            let proxy = choose(url, variables).unwrap();
            assert_eq!(proxy.as_ref().map(Proxy::host), wanted, "{variables}");
        }
    }

    #[test]
    fn no_proxy_takes_domains_ports_and_networks() {
        for (url, no_proxy, is_direct) in [
            ("https://api.a.test", "localhost, a.test", true),
            ("https://a.test", ".a.test", true),
            ("https://data.test", "a.test", false),
            ("https://a.test", "*", true),
            ("https://a.test:8", "a.test:8", true),
            ("https://a.test:9", "a.test:8", false),
            ("https://127.1.2.3", "127.1.0.0/16", true),
            ("https://127.2.2.3", "127.1.0.0/16", false),
        ] {
            let proxy = choose(url, &format!("all_proxy=p:1;NO_PROXY={no_proxy}")).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{url} with {no_proxy}");
        }
    }

    #[test]
    fn a_password_is_decoded_and_stays_out_of_errors() {
        let proxy = choose("https://a.test", "https_proxy=http://me:a%40b@p:1").unwrap();
        assert_eq!(proxy.unwrap().password(), Some("a@b"));
        let error = choose("https://a.test", "HTTPS_PROXY=htp://me:secret@p:1").unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("HTTPS_PROXY") && !message.contains("secret"));
    }
}
