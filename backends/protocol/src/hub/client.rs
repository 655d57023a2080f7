//! What is asked of the hub over HTTP.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::{Agent, Body};

use super::names::{ModelName, is_commit};

/// How long the hub may stay silent.
const PATIENCE: Duration = Duration::from_secs(60);
const MEGABYTE: u64 = 1_000_000;

/// It has no `Debug`, so that the token stays out of logs.
#[derive(Clone)]
pub(super) struct Client {
    endpoint: String,
    token: Option<String>,
}

/// A file on its way, from the byte `start` to its end.
pub(super) struct Transfer {
    pub start: u64,
    pub body: Body,
}

impl Transfer {
    /// Its size in brackets, unless it is small.
    pub fn describe(&self) -> String {
        let size = self
            .body
            .content_length()
            .map_or(0, |rest| self.start + rest);
        match (size / MEGABYTE, self.start / MEGABYTE) {
            (0, _) => String::new(),
            (size, 0) => format!(" ({size} MB)"),
            (size, had) => format!(" ({size} MB, continuing from {had} MB)"),
        }
    }
}

impl Client {
    pub fn new(endpoint: Option<&str>, token: Option<&str>) -> Self {
        let endpoint = endpoint.unwrap_or("https://huggingface.co");
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().into()),
        }
    }

    /// The commit that the model's revision stands for, asked by way of one of its files.
    pub fn commit(&self, model: &ModelName, file: &str) -> Result<String> {
        let mut url = self.url(model, &model.revision, file);
        // A redirect to the file's storage has the commit, which its target lacks. One for a
        // renamed model does not.
        for _ in 0..5 {
            let response = self
                .request(Method::HEAD, &url, 0)?
                .context("the hub has no such model or revision, and there is no such folder")?;
            match (
                header(&response, "x-repo-commit"),
                header(&response, "location"),
            ) {
                (Some(commit), _) if is_commit(commit) => return Ok(commit.into()),
                (_, Some(path)) if path.starts_with('/') => {
                    url = format!("{}{path}", self.endpoint)
                }
                _ => break,
            }
        }
        bail!("{} did not say which commit it is", self.endpoint)
    }

    /// A file from the byte `from` on if the hub grants that, and else all of it. `None` if the
    /// model has no such file.
    pub fn get(
        &self,
        model: &ModelName,
        commit: &str,
        name: &str,
        from: u64,
    ) -> Result<Option<Transfer>> {
        let Some(response) = self.request(Method::GET, &self.url(model, commit, name), from)?
        else {
            return Ok(None);
        };
        let start = match response.status() {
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

    fn url(&self, model: &ModelName, revision: &str, name: &str) -> String {
        let revision = revision.replace('/', "%2F");
        format!(
            "{}/{}/resolve/{revision}/{name}",
            self.endpoint, model.repository
        )
    }

    /// `None` if there is no such file. Only a GET follows redirects, and the token never leaves
    /// the hub's host.
    fn request(&self, method: Method, url: &str, from: u64) -> Result<Option<Response<Body>>> {
        let agent: Agent = http_client::config(url)?
            .max_redirects(if method == Method::GET { 10 } else { 0 })
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            // A range would count compressed bytes.
            .accept_encoding("identity")
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .build()
            .into();
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let response = agent
            .run(request.body(())?)
            .with_context(|| format!("cannot reach {}", self.endpoint))?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                bail!(
                    "the hub answered {status}: check the name, and set HF_TOKEN if the model is private or gated"
                )
            }
            StatusCode::RANGE_NOT_SATISFIABLE if from > 0 => Ok(Some(response)),
            status if status.as_u16() >= 400 => bail!("the hub answered {status} for {url}"),
            _ => Ok(Some(response)),
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
