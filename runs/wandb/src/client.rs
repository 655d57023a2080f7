//! The requests: three GraphQL operations, and the stream of a run's lines.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use http_client::InvalidProxy;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};
use ureq::Agent;

use super::{Account, Project, Snapshot};
use store::StoreError;

const GRAPHQL: &str = "graphql";
/// The official client's limits for one request.
const GRAPHQL_TIMEOUT: Duration = Duration::from_secs(30);
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
/// The longest pause before a request, after a reply has said that the rate limit is used up.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The waits before repeating a GraphQL request that has met a conflict.
const CONFLICT_WAITS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
/// The characters of a reply that are quoted in a message.
const QUOTED: usize = 200;
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

const VIEWER: &str = "query Viewer { viewer { entity username } }";
const STATUS: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) { \
    model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { id historyLineCount } } }";
const UPSERT: &str = "mutation UpsertBucket($name: String, $project: String, $entity: String, \
    $displayName: String, $groupName: String, $tags: [String!], $config: JSONString) { \
    upsertBucket(input: {name: $name, modelName: $project, entityName: $entity, \
    displayName: $displayName, groupName: $groupName, tags: $tags, config: $config}) { \
    inserted bucket { id name displayName historyLineCount project { name entity { name } } } } }";

/// Why something was not delivered.
#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    /// Worth trying again, after the time that the server has named, if it has.
    #[error("{0}")]
    Passing(String, Option<Duration>),
    /// The server has failed on this run. It may take others, and this one later.
    #[error("{0}")]
    Internal(String),
    /// The request has met another's change of the same run.
    #[error("{0}")]
    Conflict(String),
    /// No run will be taken.
    #[error("{0}")]
    Refused(String),
    /// This run is not taken; others may be.
    #[error("{0}")]
    Rejected(String),
    /// This run has been deleted there.
    #[error("{0}")]
    Deleted(String),
    /// Our own files cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A run that exists on the server.
pub(super) struct Bucket {
    pub entity: String,
    /// The lines of its history.
    pub lines: usize,
    stream: String,
}

/// A connection to one project.
pub struct Client {
    agent: Agent,
    account: Account,
    pub(super) project: Project,
    /// When the rate limit allows the next request.
    ready_at: Cell<Instant>,
}

impl Client {
    /// Sends nothing yet.
    pub fn new(project: Project, account: Account) -> Result<Self, InvalidProxy> {
        let config = http_client::config(&project.server)?
            // Runs go only to the server that the user has named.
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            account,
            project,
            ready_at: Cell::new(Instant::now()),
        })
    }

    /// The name of the key's owner.
    pub fn viewer(&self) -> Result<String, Trouble> {
        let data = self.graphql("Viewer", VIEWER, json!({}))?;
        let name = ["username", "entity"]
            .iter()
            .find_map(|field| data["viewer"][field].as_str());
        name.map(str::to_owned)
            .ok_or_else(|| Trouble::Refused(self.wrong_key()))
    }

    fn wrong_key(&self) -> String {
        format!(
            "{} does not accept the key from {}",
            self.project.server, self.account.source
        )
    }

    /// The lines of a run's history; `None` if there is no such run.
    pub(super) fn lines(&self, entity: &str, id: &str) -> Result<Option<usize>, Trouble> {
        let variables = json!({"project": self.project.name, "entity": entity, "name": id});
        let data = self.graphql("RunResumeStatus", STATUS, variables)?;
        let bucket = &data["model"]["bucket"];
        Ok(bucket.is_object().then(|| line_count(bucket)))
    }

    /// Makes the run, or finds it.
    pub(super) fn upsert(&self, id: &str, run: &Snapshot) -> Result<Bucket, Trouble> {
        let wrapped = |(key, value): (&String, &Value)| (key.clone(), json!({"value": value}));
        let mut config: Map<_, _> = run.config.iter().map(wrapped).collect();
        // Without `t`, the official client takes the run for one that never started.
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
        let (bucket, server) = (&data["upsertBucket"]["bucket"], &self.project.server);
        let project = &bucket["project"];
        let Some((entity, name)) = project["entity"]["name"]
            .as_str()
            .zip(project["name"].as_str())
        else {
            return Err(Trouble::Refused(format!(
                "{server} does not say where it has put a run"
            )));
        };
        let path = [entity, name, id].map(|part| utf8_percent_encode(part, SEGMENT).to_string());
        Ok(Bucket {
            entity: entity.to_owned(),
            lines: line_count(bucket),
            stream: format!("files/{}/file_stream", path.join("/")),
        })
    }

    pub(super) fn stream(&self, bucket: &Bucket, body: &Value) -> Result<(), Trouble> {
        self.post(&bucket.stream, body).map(drop)
    }

    fn graphql(&self, name: &str, query: &str, variables: Value) -> Result<Value, Trouble> {
        let body = json!({"operationName": name, "query": query, "variables": variables});
        let mut waits = CONFLICT_WAITS.into_iter();
        let text = loop {
            match (self.post(GRAPHQL, &body), waits.next()) {
                (Err(Trouble::Conflict(_)), Some(wait)) => thread::sleep(wait),
                (reply, _) => break reply?,
            }
        };
        let mut reply: Value = serde_json::from_str(&text).unwrap_or_default();
        match (
            reply["errors"][0]["message"].as_str(),
            reply["data"].is_object(),
        ) {
            (Some(error), _) if is_about_deletion(error) => {
                Err(Trouble::Deleted(self.quote("", error)))
            }
            (Some(error), _) => Err(Trouble::Rejected(self.quote("", error))),
            (None, true) => Ok(reply["data"].take()),
            (None, false) => Err(Trouble::Passing(self.quote(" with no data", &text), None)),
        }
    }

    fn post(&self, path: &str, body: &Value) -> Result<String, Trouble> {
        let server = &self.project.server;
        let unreachable = |error| Trouble::Passing(format!("cannot reach {server}: {error}"), None);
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
            .header("Authorization", self.account.authorization())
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
        if let (200..300, Some(reset)) = (status, reset) {
            self.ready_at.set(Instant::now() + reset.min(MAX_PAUSE));
        }
        let message = || self.quote(&format!(" {status}"), &text);
        Err(match status {
            200..300 => return Ok(text),
            401 => Trouble::Refused(self.wrong_key()),
            400 | 409 if is_about_deletion(&text) => Trouble::Deleted(message()),
            404 if path != GRAPHQL => Trouble::Deleted(message()),
            409 => Trouble::Conflict(message()),
            410 => Trouble::Deleted(message()),
            300..400 | 403 | 404 | 501 => Trouble::Refused(message()),
            400 | 413 | 422 => Trouble::Rejected(message()),
            500 => Trouble::Internal(message()),
            _ => Trouble::Passing(message(), wait),
        })
    }

    fn quote(&self, how: &str, reply: &str) -> String {
        let concealed = self.account.conceal(reply);
        let words: String = Vec::from_iter(concealed.split_whitespace())
            .join(" ")
            .chars()
            .take(QUOTED)
            .collect();
        format!("{} answers{how}: {words}", self.project.server)
    }
}

fn line_count(bucket: &Value) -> usize {
    bucket["historyLineCount"].as_u64().unwrap_or(0) as usize
}

fn is_about_deletion(reply: &str) -> bool {
    reply.contains("previously created and deleted")
}
