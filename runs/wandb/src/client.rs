//! The W&B HTTP API: three GraphQL operations, and a run's file stream. The API calls a run a
//! "bucket", and a project a "model".

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use http_client::InvalidProxy;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};
use store::StoreError;
use ureq::Agent;

use crate::{ApiKey, Project, RunData};

const GRAPHQL: &str = "graphql";
/// The timeouts are those of the official client.
const GRAPHQL_TIMEOUT: Duration = Duration::from_secs(30);
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
/// The longest pause before a request, after a reply has said that the rate limit is used up.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The waits before each retry of a GraphQL request that failed with a conflict.
const CONFLICT_WAITS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
/// The most characters of a reply that an error message quotes.
const MAX_QUOTED_CHARS: usize = 200;
/// The characters that are percent-encoded in a segment of a URL path.
const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

const VIEWER: &str = "query Viewer { viewer { entity username } }";
const RESUME_STATUS: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) { \
    model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { id historyLineCount } } }";
const UPSERT: &str = "mutation UpsertBucket($name: String, $project: String, $entity: String, \
    $displayName: String, $groupName: String, $tags: [String!], $config: JSONString) { \
    upsertBucket(input: {name: $name, modelName: $project, entityName: $entity, \
    displayName: $displayName, groupName: $groupName, tags: $tags, config: $config}) { \
    inserted bucket { id name displayName historyLineCount project { name entity { name } } } } }";

/// Why a request or an upload failed.
#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    /// A temporary failure, with the wait that the server has asked for, if any.
    #[error("{0}")]
    Transient(String, Option<Duration>),
    /// An internal server error (500) on this run. Other runs, or a retry, may succeed.
    #[error("{0}")]
    Internal(String),
    /// The request conflicted with a concurrent change of the same run.
    #[error("{0}")]
    Conflict(String),
    /// The server accepts no run, for example because the API key is wrong.
    #[error("{0}")]
    Fatal(String),
    /// The server rejects this run, but may accept others.
    #[error("{0}")]
    Rejected(String),
    /// The run has been deleted on the server.
    #[error("{0}")]
    Deleted(String),
    /// The run's record in the store cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A run that exists on the server.
pub(crate) struct RemoteRun {
    pub entity: String,
    /// The number of history rows that the server has.
    pub lines: usize,
    /// The URL path of the run's file stream.
    stream_path: String,
}

/// An HTTP client for one W&B project.
pub struct Client {
    agent: Agent,
    key: ApiKey,
    pub(crate) project: Project,
    /// When the rate limit allows the next request.
    ready_at: Cell<Instant>,
}

impl Client {
    /// Creates a client, without contacting the server.
    pub fn new(project: Project, key: ApiKey) -> Result<Self, InvalidProxy> {
        let config = http_client::config(&project.server)?
            // Redirects are not followed, so that runs go only to the server that the user has
            // named.
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            key,
            project,
            ready_at: Cell::new(Instant::now()),
        })
    }

    /// The name of the key's owner.
    pub fn viewer(&self) -> Result<String, UploadError> {
        let data = self.graphql("Viewer", VIEWER, json!({}))?;
        let name = ["username", "entity"]
            .iter()
            .find_map(|field| data["viewer"][field].as_str());
        name.map(str::to_owned)
            .ok_or_else(|| UploadError::Fatal(self.wrong_key()))
    }

    fn wrong_key(&self) -> String {
        format!(
            "{} does not accept the key from {}",
            self.project.server, self.key.source
        )
    }

    /// The number of history rows that the server has of a run, or `None` if it has no such run.
    pub(crate) fn history_lines(
        &self,
        entity: &str,
        id: &str,
    ) -> Result<Option<usize>, UploadError> {
        let variables = json!({"project": self.project.name, "entity": entity, "name": id});
        let data = self.graphql("RunResumeStatus", RESUME_STATUS, variables)?;
        let bucket = &data["model"]["bucket"];
        Ok(bucket.is_object().then(|| line_count(bucket)))
    }

    /// Creates the run with this id on the server, or updates its names and config.
    pub(crate) fn upsert(&self, id: &str, run: &RunData) -> Result<RemoteRun, UploadError> {
        let wrapped = |(key, value): (&String, &Value)| (key.clone(), json!({"value": value}));
        let mut config: Map<_, _> = run.config.iter().map(wrapped).collect();
        // Without the telemetry field `t`, the official client treats the run as never started.
        config.insert("_wandb".to_owned(), json!({"value": {"t": {}}}));
        let variables = json!({
            "name": id,
            "project": self.project.name,
            "entity": self.project.entity,
            "displayName": run.name,
            "groupName": run.group,
            "tags": [run.tag],
            "config": Value::from(config).to_string(),
        });
        let data = self.graphql("UpsertBucket", UPSERT, variables)?;
        let bucket = &data["upsertBucket"]["bucket"];
        let project = &bucket["project"];
        let Some((entity, name)) = project["entity"]["name"]
            .as_str()
            .zip(project["name"].as_str())
        else {
            return Err(UploadError::Fatal(format!(
                "{} did not return the run's project and entity",
                self.project.server
            )));
        };
        let path =
            [entity, name, id].map(|part| utf8_percent_encode(part, PATH_SEGMENT).to_string());
        Ok(RemoteRun {
            entity: entity.to_owned(),
            lines: line_count(bucket),
            stream_path: format!("files/{}/file_stream", path.join("/")),
        })
    }

    /// Posts to a run's file stream, which takes history rows, the summary and the run's status.
    pub(crate) fn stream(&self, run: &RemoteRun, body: &Value) -> Result<(), UploadError> {
        self.post(&run.stream_path, body).map(drop)
    }

    /// Runs a GraphQL operation, retrying after a conflict, and returns the `data` of the reply.
    fn graphql(&self, name: &str, query: &str, variables: Value) -> Result<Value, UploadError> {
        let body = json!({"operationName": name, "query": query, "variables": variables});
        let mut waits = CONFLICT_WAITS.into_iter();
        let text = loop {
            match (self.post(GRAPHQL, &body), waits.next()) {
                (Err(UploadError::Conflict(_)), Some(wait)) => thread::sleep(wait),
                (reply, _) => break reply?,
            }
        };
        let mut reply: Value = serde_json::from_str(&text).unwrap_or_default();
        match reply["errors"][0]["message"].as_str() {
            Some(error) if is_about_deletion(error) => {
                Err(UploadError::Deleted(self.quote("", error)))
            }
            Some(error) => Err(UploadError::Rejected(self.quote("", error))),
            None if reply["data"].is_object() => Ok(reply["data"].take()),
            None => Err(UploadError::Transient(
                self.quote(" with no data", &text),
                None,
            )),
        }
    }

    /// Posts JSON, after any wait that the rate limit requires, and returns the body of the reply.
    fn post(&self, path: &str, body: &Value) -> Result<String, UploadError> {
        let server = &self.project.server;
        let unreachable =
            |error| UploadError::Transient(format!("cannot reach {server}: {error}"), None);
        let timeout = if path == GRAPHQL {
            GRAPHQL_TIMEOUT
        } else {
            STREAM_TIMEOUT
        };
        thread::sleep(self.ready_at.get().duration_since(Instant::now()));
        let mut response = (self.agent.post(format!("{server}/{path}")))
            .config()
            .timeout_global(Some(timeout))
            .build()
            .header("Authorization", self.key.authorization())
            .content_type("application/json")
            .send(body.to_string())
            .map_err(unreachable)?;
        let text = response.body_mut().read_to_string().map_err(unreachable)?;
        let number = |name: &str| -> Option<f64> {
            response.headers().get(name)?.to_str().ok()?.parse().ok()
        };
        let seconds = |name: &str| Duration::try_from_secs_f64(number(name)?).ok();
        let status = response.status().as_u16();
        let is_limited = status == 429 || number("ratelimit-remaining").is_some_and(|n| n < 1.0);
        let reset = seconds("ratelimit-reset").filter(|_| is_limited);
        let wait = seconds("retry-after").or(reset);
        if let Some(reset) = reset
            && response.status().is_success()
        {
            self.ready_at.set(Instant::now() + reset.min(MAX_PAUSE));
        }
        let message = || self.quote(&format!(" {status}"), &text);
        Err(match status {
            200..300 => return Ok(text),
            401 => UploadError::Fatal(self.wrong_key()),
            400 | 409 if is_about_deletion(&text) => UploadError::Deleted(message()),
            404 if path != GRAPHQL => UploadError::Deleted(message()),
            409 => UploadError::Conflict(message()),
            410 => UploadError::Deleted(message()),
            300..400 | 403 | 404 | 501 => UploadError::Fatal(message()),
            400 | 413 | 422 => UploadError::Rejected(message()),
            500 => UploadError::Internal(message()),
            _ => UploadError::Transient(message(), wait),
        })
    }

    /// An error message with the start of the server's reply, from which the API key is removed.
    fn quote(&self, detail: &str, reply: &str) -> String {
        let redacted = self.key.redact(reply);
        let excerpt: String = Vec::from_iter(redacted.split_whitespace())
            .join(" ")
            .chars()
            .take(MAX_QUOTED_CHARS)
            .collect();
        format!("{} answers{detail}: {excerpt}", self.project.server)
    }
}

fn line_count(bucket: &Value) -> usize {
    bucket["historyLineCount"].as_u64().unwrap_or(0) as usize
}

fn is_about_deletion(reply: &str) -> bool {
    reply.contains("previously created and deleted")
}
