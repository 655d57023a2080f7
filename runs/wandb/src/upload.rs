//! Uploads one run at a time, sending only what the server lacks.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store::Store;

use crate::client::RemoteRun;
use crate::record::{LockedRecord, RunRecord};
use crate::{Client, JsonFields, RunData, UploadError};

/// How often an idle run sends an empty request. The server marks a silent run as crashed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
/// The bytes of history in one request. The server accepts about 10 MiB.
const BATCH_BYTES: usize = 2 << 20;

/// The group and the tag of a run that another has replaced.
const SUPERSEDED: &str = "superseded";

/// The result of uploading or exporting one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// New data was sent.
    Sent,
    /// The destination already had everything.
    UpToDate,
    /// Another process is sending this run.
    Busy,
}

/// A run that exists on the server and has not been ended there.
struct OpenRun {
    locked: LockedRecord,
    remote: RemoteRun,
    last_request: Instant,
}

/// Sends runs to one project.
pub struct Uploader {
    store: Store,
    client: Client,
    /// Whether to ask the server if it still has the runs that were uploaded before.
    verify: bool,
    /// The unfinished runs, by [`RunData::key`].
    open_runs: HashMap<Vec<u8>, OpenRun>,
}

impl Uploader {
    /// With `verify`, a run that was uploaded before is sent again if the server has lost it.
    pub fn new(store: Store, client: Client, verify: bool) -> Self {
        Self {
            store,
            client,
            verify,
            open_runs: HashMap::new(),
        }
    }

    /// Sends what the server lacks of a run. After an error, the next call asks the server where to
    /// resume.
    pub fn send(&mut self, run: &RunData) -> Result<SendStatus, UploadError> {
        match self.try_send(run) {
            // The second try finds that the id has been deleted, and picks a new one.
            Err(UploadError::Deleted(_)) => self.try_send(run),
            other => other,
        }
    }

    /// Marks the unfinished runs as preempted, which tells the server that they will resume later.
    pub fn mark_preempted(&mut self) -> Result<(), UploadError> {
        let body = json!({"preempting": true});
        for (_, open) in self.open_runs.drain() {
            self.client.stream(&open.remote, &body)?;
        }
        Ok(())
    }

    /// Makes one attempt to send what the server lacks of `run`, and updates the run's record.
    fn try_send(&mut self, run: &RunData) -> Result<SendStatus, UploadError> {
        let mut open = match self.open_runs.remove(&run.key) {
            Some(open) => open,
            None => match LockedRecord::open(&self.store, &self.client.project, run)? {
                None => return Ok(SendStatus::Busy),
                Some(locked) if self.is_uploaded(&locked.record, run)? => {
                    return Ok(SendStatus::UpToDate);
                }
                Some(locked) => self.open_run(locked, run)?,
            },
        };
        if run.has_succeeded() && !open.locked.record.is_prefix_of(run) {
            open = self.supersede(open, run)?;
        }
        if open.remote.lines < run.history.len() {
            open.locked.record.record_sent_rows(run);
            open.locked.save()?;
        }
        let status = self.send_new_rows(&mut open, run)?;
        if run.end.is_some() {
            open.locked.record.uploaded_end = run.ended_at();
            open.locked.save()?;
        } else {
            self.open_runs.insert(run.key.clone(), open);
        }
        Ok(status)
    }

    /// Replaces a run that has rows of an attempt that was rolled back. Rows on the server cannot
    /// be changed, so the old run is moved out of its group, and the correct history goes to a new
    /// run.
    fn supersede(&self, mut open: OpenRun, run: &RunData) -> Result<OpenRun, UploadError> {
        let old = RunData {
            group: SUPERSEDED.to_owned(),
            tag: SUPERSEDED.to_owned(),
            ..run.clone()
        };
        self.client.upsert(&open.locked.record.id, &old)?;
        let end = json!({"complete": true, "exitcode": 1});
        self.client.stream(&open.remote, &end)?;
        open.locked.record = RunRecord::with_new_id();
        self.open_run(open.locked, run)
    }

    /// Whether the server already has the whole run, including its end.
    fn is_uploaded(&self, record: &RunRecord, run: &RunData) -> Result<bool, UploadError> {
        if run.end.is_none() || record.uploaded_end != run.ended_at() {
            return Ok(false);
        }
        match &record.entity {
            Some(entity) if self.verify => {
                Ok(self.client.history_lines(entity, &record.id)? >= Some(run.history.len()))
            }
            _ => Ok(true),
        }
    }

    /// Creates or finds the run on the server. A run that was deleted there gets a new id.
    fn open_run(&self, mut locked: LockedRecord, run: &RunData) -> Result<OpenRun, UploadError> {
        locked.save()?;
        let remote = match self.client.upsert(&locked.record.id, run) {
            Err(UploadError::Deleted(_)) => {
                locked.record = RunRecord::with_new_id();
                locked.save()?;
                self.client.upsert(&locked.record.id, run)?
            }
            other => other?,
        };
        locked.record.entity = Some(remote.entity.clone());
        locked.record.uploaded_end = None;
        locked.save()?;
        Ok(OpenRun {
            locked,
            remote,
            last_request: Instant::now(),
        })
    }

    /// Sends the history rows that the server lacks and the summary, or else a heartbeat if one is
    /// due.
    fn send_new_rows(&self, open: &mut OpenRun, run: &RunData) -> Result<SendStatus, UploadError> {
        let has_new_data = open.remote.lines < run.history.len() || run.end.is_some();
        let mut lines = run
            .rows(open.remote.lines)
            .map(|row| json_line(&row))
            .peekable();
        while lines.peek().is_some() {
            let mut batch = Vec::new();
            let mut bytes = 0;
            while let Some(line) = lines.next_if(|_| bytes < BATCH_BYTES) {
                bytes += line.len();
                batch.push(line);
            }
            let history = json!({"offset": open.remote.lines, "content": batch});
            self.client.stream(
                &open.remote,
                &json!({"files": {"wandb-history.jsonl": history}}),
            )?;
            open.remote.lines += batch.len();
        }
        if has_new_data {
            self.client.stream(&open.remote, &summary_request(run))?;
            open.last_request = Instant::now();
            return Ok(SendStatus::Sent);
        }
        if open.last_request.elapsed() >= HEARTBEAT_INTERVAL {
            self.client.stream(&open.remote, &json!({}))?;
            open.last_request = Instant::now();
        }
        Ok(SendStatus::UpToDate)
    }
}

/// The request body with a run's summary, and with its exit code if the run has ended.
fn summary_request(run: &RunData) -> Value {
    let mut summary = run.summary();
    let mut body = json!({});
    if let Some(end) = &run.end {
        summary.insert(
            "_wandb".to_owned(),
            json!({"runtime": end.seconds as i32}).to_string(),
        );
        body = json!({"complete": true, "exitcode": end.exit_code});
    }
    body["files"] = json!({"wandb-summary.json": {"offset": 0, "content": [json_line(&summary)]}});
    body
}

fn json_line(items: &JsonFields) -> String {
    let pair =
        |(name, value): (&String, &String)| format!("{}:{value}", Value::from(name.as_str()));
    format!("{{{}}}", Vec::from_iter(items.iter().map(pair)).join(","))
}
