//! A strict mock of the W&B server, on loopback. It records every request that breaks the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

pub const API_KEY: &str = "0123456789abcdef0123456789abcdef01234567";

/// The variables of `UpsertBucket`, as the official client names them.
const UPSERT_VARIABLES: &str = "id name project entity displayName groupName jobType notes description host \
    commit program repo sweep state config summaryMetrics tags debug";

/// A run as the server stores it, without W&B's own `_wandb` fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    /// The run's entity, project, name, group and tags.
    pub metadata: Value,
    pub config: Value,
    pub history: Vec<Value>,
    pub summary: Value,
    pub exit_code: Option<i64>,
    pub preempted: bool,
}

/// The mock server's data, and the faults that a test can inject.
#[derive(Default)]
pub struct State {
    pub runs: BTreeMap<String, Run>,
    /// The ids of deleted runs, which may not be used again.
    pub deleted: Vec<String>,
    pub requests: usize,
    /// The statuses that the next requests get, in place of being served.
    pub forced_statuses: VecDeque<u16>,
    /// This many history writes are applied, but answered with an error.
    pub lost_replies: usize,
    /// Every write to the stream of the run with this name gets this status.
    pub broken_run: Option<(String, u16)>,
    /// The headers of every reply, in place of `Retry-After: 1`.
    pub headers: Option<&'static str>,
    /// The requests that broke the protocol.
    violations: Vec<String>,
}

/// A mock W&B server, which listens until the test process ends.
pub struct Server {
    address: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { address, state }
    }

    /// Points a command's W&B client at this server, and disables the official client's requests to
    /// any other host.
    pub fn direct<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let off = [
            "X_DISABLE_STATS",
            "X_DISABLE_META",
            "X_DISABLE_MACHINE_INFO",
            "DISABLE_GIT",
        ];
        command
            .envs(off.map(|name| (format!("WANDB_{name}"), "true")))
            .env("WANDB_ERROR_REPORTING", "false")
            .env("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", &self.address)
            .env("WANDB_BASE_URL", &self.address)
            .env("WANDB_API_KEY", API_KEY)
    }

    pub fn host(&self) -> &str {
        self.address.trim_start_matches("http://")
    }

    /// Locks the server's state, and asserts that no request has broken the protocol.
    #[track_caller]
    pub fn state(&self) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap();
        assert_eq!(state.violations, [""; 0]);
        state
    }

    /// The server's runs, sorted by name.
    #[track_caller]
    pub fn runs(&self) -> Vec<Run> {
        let mut runs = Vec::from_iter(self.state().runs.values().cloned());
        runs.sort_by_key(|run| run.metadata["name"].to_string());
        runs
    }
}

/// Answers the one HTTP request of a connection.
fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = (&mut reader)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map_or("", |(_, value)| value)
    };
    let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let line = head.first()?;
    let mut state = state.lock().unwrap();
    state.requests += 1;
    let (status, reply) = if let Some(status) = state.forced_statuses.pop_front() {
        (
            status,
            json!({"error": format!("no service for {}", header("authorization"))}),
        )
    } else if header("authorization")
        != format!("Basic {}", BASE64_STANDARD.encode(format!("api:{API_KEY}")))
    {
        (
            401,
            json!({"errors": [{"message": "user is not logged in"}]}),
        )
    } else {
        let json = serde_json::from_slice(&body)
            .ok()
            .filter(|_| header("content-type") == "application/json");
        json.and_then(|json| state.handle(line, &json))
            .unwrap_or_else(|| {
                state
                    .violations
                    .push(format!("{line}: {}", String::from_utf8_lossy(&body)));
                (400, json!({}))
            })
    };
    let reply = reply.to_string();
    let head = format!(
        "Content-Type: application/json\r\nContent-Length: {}\r\n{}\r\nConnection: close",
        reply.len(),
        state.headers.unwrap_or("Retry-After: 1")
    );
    write!(stream, "HTTP/1.1 {status} X\r\n{head}\r\n\r\n{reply}").ok()
}

/// The request handlers. Each returns a status and a body, or `None` if the request breaks the
/// protocol.
impl State {
    fn handle(&mut self, line: &str, body: &Value) -> Option<(u16, Value)> {
        let path = line.strip_prefix("POST /")?.split(' ').next()?;
        let variables = &body["variables"];
        let data = match (
            Vec::from_iter(path.split('/')).as_slice(),
            body["operationName"].as_str(),
        ) {
            (["files", entity, project, id, "file_stream"], _) => {
                return self.stream([entity, project, id], body);
            }
            (["graphql"], Some("UpsertBucket")) => return self.upsert(variables),
            (["graphql"], Some("Viewer")) => {
                json!({"viewer": {"entity": "lab", "username": "user"}})
            }
            (["graphql"], Some("ServerFeaturesQuery")) => json!({"serverInfo": {"features": []}}),
            (["graphql"], Some("RunResumeStatus")) => {
                let run = self.runs.get(variables["name"].as_str()?);
                json!({"model": {"bucket": run.map(|run| json!({"id": "x", "historyLineCount": run.history.len()}))}})
            }
            _ => return None,
        };
        Some((200, json!({"data": data})))
    }

    fn upsert(&mut self, variables: &Value) -> Option<(u16, Value)> {
        let is_known = |name: &String| {
            UPSERT_VARIABLES
                .split_whitespace()
                .any(|known| known == name)
        };
        let id = variables["name"].as_str()?;
        if !variables.as_object()?.keys().all(is_known) || !id.chars().all(char::is_alphanumeric) {
            return None;
        }
        if self.deleted.iter().any(|deleted| deleted == id) {
            let message = format!("run {id} was previously created and deleted; try a new run id");
            return Some((409, json!({"errors": [{"message": message}]})));
        }
        let run = self.runs.entry(id.to_owned()).or_default();
        let entity = variables["entity"]
            .as_str()
            .filter(|name| !name.is_empty())
            .unwrap_or("lab");
        if let Some(name) = variables["displayName"].as_str() {
            run.metadata = json!({"entity": entity, "project": variables["project"], "name": name, "group": variables["groupName"], "tags": variables["tags"]});
        }
        if let Some(config) = variables["config"].as_str() {
            let parsed: Value = serde_json::from_str(config).ok()?;
            parsed["_wandb"]["value"].get("t")?;
            for entry in parsed.as_object()?.values() {
                entry.get("value")?;
            }
            run.config = parse_line(config)?;
        }
        let project = json!({"name": variables["project"], "entity": {"name": entity}});
        let bucket = json!({"id": id, "name": id, "displayName": run.metadata["name"], "historyLineCount": run.history.len(), "project": project});
        Some((
            200,
            json!({"data": {"upsertBucket": {"inserted": true, "bucket": bucket}}}),
        ))
    }

    fn stream(&mut self, [entity, project, id]: [&str; 3], body: &Value) -> Option<(u16, Value)> {
        let Some(run) = self.runs.get_mut(id) else {
            return self
                .deleted
                .iter()
                .any(|deleted| deleted == id)
                .then(|| (404, json!({})));
        };
        if run.metadata["entity"] != entity || run.metadata["project"] != project {
            return None;
        }
        if let Some((name, status)) = &self.broken_run
            && run.metadata["name"] == **name
        {
            return Some((*status, json!({})));
        }
        for (name, file) in body["files"].as_object().into_iter().flatten() {
            let lines = file["content"]
                .as_array()?
                .iter()
                .map(|line| parse_line(line.as_str()?));
            let lines = lines.collect::<Option<Vec<_>>>()?;
            match (name.as_str(), &lines[..]) {
                // A line may be neither skipped nor sent twice.
                ("wandb-history.jsonl", _) if file["offset"] == run.history.len() => {
                    run.history.extend(lines)
                }
                ("wandb-summary.json", [only]) if file["offset"] == 0 => run.summary = only.clone(),
                _ => return None,
            }
        }
        run.preempted = body["preempting"] == true;
        if body["complete"] == true {
            run.exit_code = Some(body["exitcode"].as_i64()?);
        }
        if self.lost_replies > 0 && body["files"].get("wandb-history.jsonl").is_some() {
            self.lost_replies -= 1;
            return Some((502, json!({})));
        }
        Some((200, json!({"exitcode": null, "limits": {}})))
    }
}

/// Parses a JSON object, with a bare `NaN` as a string and every number as a float, so that `1`
/// equals `1.0`.
fn parse_line(line: &str) -> Option<Value> {
    let mut object: serde_json::Map<_, Value> =
        serde_json::from_str(&line.replace(":NaN", ":\"NaN\"")).ok()?;
    object.remove("_wandb");
    for value in object.values_mut() {
        *value = value.as_f64().map_or(value.take(), Value::from);
    }
    Some(object.into())
}
