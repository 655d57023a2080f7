//! The HTTP requests to the hub.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use iri_string::types::{UriReferenceStr, UriStr};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::{Agent, Body};

use super::names::{ModelName, is_commit};
use super::retry;

/// The limit for connecting, and for each read.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_REDIRECTS: u32 = 5;
const MAX_GET_REDIRECTS: u32 = 10;
const MEGABYTE: u64 = 1_000_000;

/// An HTTP client for one endpoint. `Debug` is not derived, so that the token stays out of logs.
#[derive(Clone)]
pub(super) struct Client {
    endpoint: String,
    token: Option<String>,
}

/// A response body with a file's content from the byte offset `start` on.
pub(super) struct Transfer {
    pub start: u64,
    pub body: Body,
}

impl Transfer {
    /// The file's size in parentheses, for a progress message. Empty below one megabyte.
    pub fn size_note(&self) -> String {
        let size = self
            .body
            .content_length()
            .map_or(0, |rest| self.start + rest);
        match (size / MEGABYTE, self.start / MEGABYTE) {
            (0, _) => String::new(),
            (size, 0) => format!(" ({size} MB)"),
            (size, received) => format!(" ({size} MB, continuing from {received} MB)"),
        }
    }
}

impl Client {
    pub fn new(endpoint: Option<&str>, token: Option<&str>) -> Self {
        let endpoint = endpoint.unwrap_or("https://huggingface.co");
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token
                .map(str::trim)
                .filter(|token| !token.is_empty())
                .map(String::from),
        }
    }

    /// Resolves the model's revision to a commit, with a HEAD request for `file`.
    pub fn commit(&self, model: &ModelName, file: &str) -> Result<String> {
        let mut url = self.url(model, &model.revision, file);
        // Redirects are followed by hand. A redirect to the file's storage carries the commit and
        // its target does not; a redirect for a renamed model carries none.
        for _ in 0..MAX_HEAD_REDIRECTS {
            let response = self.request(Method::HEAD, &url, 0)?;
            ensure!(
                response.status() != StatusCode::NOT_FOUND,
                "the hub has no such model or revision{}, and there is no such folder",
                error_note(&response)
            );
            match (
                header(&response, "x-repo-commit"),
                header(&response, "location"),
            ) {
                (Some(commit), _) if is_commit(commit) => return Ok(commit.into()),
                (_, Some(location)) => {
                    url = resolve(&url, location)
                        .with_context(|| format!("the hub redirected to `{location}`"))?;
                }
                _ => break,
            }
        }
        bail!("{} did not say which commit it is", self.endpoint)
    }

    /// Starts to download a file from the byte offset `from`, or from the start if the hub ignores
    /// the range. `None` if the model has no such file.
    pub fn get(
        &self,
        model: &ModelName,
        commit: &str,
        name: &str,
        from: u64,
    ) -> Result<Option<Transfer>> {
        let response = self.request(Method::GET, &self.url(model, commit, name), from)?;
        let start = match response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE => return self.get(model, commit, name, 0),
            StatusCode::PARTIAL_CONTENT => {
                let range = header(&response, "content-range").unwrap_or_default();
                ensure!(
                    range.starts_with(&format!("bytes {from}-")),
                    "the hub was asked for {name} from byte {from}, and sent `{range}`"
                );
                from
            }
            _ => 0,
        };
        let body = response.into_body();
        Ok(Some(Transfer { start, body }))
    }

    /// The URL of the file `name` at one revision of the model's repository.
    fn url(&self, model: &ModelName, revision: &str, name: &str) -> String {
        let revision = revision.replace('/', "%2F");
        format!(
            "{}/{}/resolve/{revision}/{name}",
            self.endpoint, model.repository
        )
    }

    /// Sends a request, and retries while the hub is busy. An error status is an error, except 404
    /// and a rejected range.
    fn request(&self, method: Method, url: &str, from: u64) -> Result<Response<Body>> {
        let mut retries = 0;
        let response = loop {
            let response = self.send(method.clone(), url, from)?;
            let status = response.status();
            let Some(delay) = retry::delay(status, response.headers(), retries) else {
                break response;
            };
            tracing::warn!("the hub answered {status}; trying again in {delay:?}");
            std::thread::sleep(delay);
            retries += 1;
        };
        let note = error_note(&response);
        match response.status() {
            StatusCode::NOT_FOUND => Ok(response),
            StatusCode::RANGE_NOT_SATISFIABLE if from > 0 => Ok(response),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => bail!(
                "the hub answered {status}{note}: check the name, and set HF_TOKEN if the model is private or gated"
            ),
            status if status.as_u16() >= 400 => bail!("the hub answered {status}{note} for {url}"),
            _ => Ok(response),
        }
    }

    /// Sends one request. Only a GET follows redirects, and the token is sent only to the
    /// endpoint's host.
    fn send(&self, method: Method, url: &str, from: u64) -> Result<Response<Body>> {
        let agent: Agent = http_client::config(url)?
            .max_redirects(if method == Method::GET {
                MAX_GET_REDIRECTS
            } else {
                0
            })
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            // With compression, a range would count compressed bytes.
            .accept_encoding("identity")
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT))
            .build()
            .into();
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.token
            && is_same_origin(url, &self.endpoint)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        agent
            .run(request.body(())?)
            .with_context(|| format!("cannot reach {}", self.endpoint))
    }
}

/// The URL that a `Location` header names in the response to `url`.
fn resolve(url: &str, location: &str) -> Result<String> {
    let base = UriStr::new(url)?.to_absolute();
    Ok(UriReferenceStr::new(location)?
        .resolve_against(base)
        .to_string())
}

/// Whether two URLs have the same scheme, host and port.
fn is_same_origin(first: &str, second: &str) -> bool {
    match (first.parse::<Uri>(), second.parse::<Uri>()) {
        (Ok(first), Ok(second)) => {
            first.scheme() == second.scheme() && first.authority() == second.authority()
        }
        _ => false,
    }
}

/// The hub's error message in parentheses, or an empty string.
fn error_note(response: &Response<Body>) -> String {
    header(response, "x-error-message").map_or_else(String::new, |message| format!(" ({message})"))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
