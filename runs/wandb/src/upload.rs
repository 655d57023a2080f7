//! Brings the server's copy of a run up to date.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::client::Bucket;
use super::ledger::{Entry, Record};
use super::{Client, Items, Snapshot, Trouble};
use store::Store;

/// The server takes a silent run for crashed.
const HEARTBEAT: Duration = Duration::from_secs(20);
/// The bytes of history in one request; the server takes about 10 MiB.
const BATCH_BYTES: usize = 2 << 20;

/// The group and the tag of a run that another has replaced.
const SUPERSEDED: &str = "superseded";

/// What came of [`Uploader::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// The server has got something new.
    News,
    /// It had everything.
    Nothing,
    /// Another process is sending this run.
    Busy,
}

/// A run that the server knows to be going on.
struct Link {
    entry: Entry,
    bucket: Bucket,
    last_word: Instant,
}

/// Sends runs to one project.
pub struct Uploader {
    store: Store,
    client: Client,
    /// Whether the server is asked about runs that were delivered before.
    verify: bool,
    links: HashMap<Vec<u8>, Link>,
}

impl Uploader {
    /// With `verify`, a run that was delivered before is sent again if the server has lost it.
    pub fn new(store: Store, client: Client, verify: bool) -> Self {
        Self {
            store,
            client,
            verify,
            links: HashMap::new(),
        }
    }

    /// Sends what the server lacks. After any trouble, the next call asks it where to go on.
    pub fn send(&mut self, run: &Snapshot) -> Result<Sent, Trouble> {
        match self.try_send(run) {
            // Making it again is refused, which gives it a new id.
            Err(Trouble::Deleted(_)) => self.try_send(run),
            other => other,
        }
    }

    /// Tells the server that the runs which have not ended will be continued some other time.
    pub fn pause(&mut self) -> Result<(), Trouble> {
        let paused = json!({"preempting": true});
        (self.links.drain()).try_for_each(|(_, link)| self.client.stream(&link.bucket, &paused))
    }

    fn try_send(&mut self, run: &Snapshot) -> Result<Sent, Trouble> {
        let mut link = match self.links.remove(&run.key) {
            Some(link) => link,
            None => match Entry::open(&self.store, &self.client.project, run)? {
                None => return Ok(Sent::Busy),
                Some(entry) if self.is_delivered(&entry.record, run)? => return Ok(Sent::Nothing),
                Some(entry) => self.connect(entry, run)?,
            },
        };
        let succeeded = run.ending.as_ref().is_some_and(|end| end.exit_code == 0);
        if succeeded && !link.entry.record.agrees_with(run) {
            link = self.supersede(link, run)?;
        }
        if link.bucket.lines < run.history.len() {
            link.entry.record.note_sending(run);
            link.entry.save()?;
        }
        let sent = self.catch_up(&mut link, run)?;
        if run.ending.is_some() {
            link.entry.record.delivered = run.ended_at();
            link.entry.save()?;
        } else {
            self.links.insert(run.key.clone(), link);
        }
        Ok(sent)
    }

    /// Replaces a run that has rows of an attempt that was rolled back. The server's lines cannot
    /// be replaced, so that run leaves its group, and the right history goes to a new one.
    fn supersede(&self, mut link: Link, run: &Snapshot) -> Result<Link, Trouble> {
        let old = Snapshot {
            group: SUPERSEDED.to_owned(),
            tag: SUPERSEDED.to_owned(),
            ..run.clone()
        };
        self.client.upsert(&link.entry.record.id, &old)?;
        let end = json!({"complete": true, "exitcode": 1});
        self.client.stream(&link.bucket, &end)?;
        link.entry.record = Record::fresh();
        self.connect(link.entry, run)
    }

    fn is_delivered(&self, record: &Record, run: &Snapshot) -> Result<bool, Trouble> {
        match &record.entity {
            _ if record.delivered.is_none() || record.delivered != run.ended_at() => Ok(false),
            Some(entity) if self.verify => {
                Ok(self.client.lines(entity, &record.id)? >= Some(run.history.len()))
            }
            _ => Ok(true),
        }
    }

    fn connect(&self, mut entry: Entry, run: &Snapshot) -> Result<Link, Trouble> {
        entry.save()?;
        let bucket = match self.client.upsert(&entry.record.id, run) {
            Err(Trouble::Deleted(_)) => {
                entry.record = Record::fresh();
                entry.save()?;
                self.client.upsert(&entry.record.id, run)?
            }
            other => other?,
        };
        (entry.record.entity, entry.record.delivered) = (Some(bucket.entity.clone()), None);
        entry.save()?;
        Ok(Link {
            entry,
            bucket,
            last_word: Instant::now(),
        })
    }

    fn catch_up(&self, link: &mut Link, run: &Snapshot) -> Result<Sent, Trouble> {
        let is_news = link.bucket.lines < run.history.len() || run.ending.is_some();
        let mut lines = run.rows(link.bucket.lines).map(|row| line(&row)).peekable();
        while lines.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(line) = lines.next_if(|_| bytes < BATCH_BYTES) {
                bytes += line.len();
                batch.push(line);
            }
            let history = json!({"offset": link.bucket.lines, "content": batch});
            self.client.stream(
                &link.bucket,
                &json!({"files": {"wandb-history.jsonl": history}}),
            )?;
            link.bucket.lines += batch.len();
        }
        if is_news || link.last_word.elapsed() >= HEARTBEAT {
            self.client.stream(
                &link.bucket,
                &if is_news { conclusion(run) } else { json!({}) },
            )?;
            link.last_word = Instant::now();
        }
        Ok(if is_news { Sent::News } else { Sent::Nothing })
    }
}

/// The summary, and the end if the run has one.
fn conclusion(run: &Snapshot) -> Value {
    let mut summary = run.summary();
    let mut body = json!({});
    if let Some(ending) = &run.ending {
        summary.insert(
            "_wandb".to_owned(),
            json!({"runtime": ending.seconds as i32}).to_string(),
        );
        body = json!({"complete": true, "exitcode": ending.exit_code});
    }
    body["files"] = json!({"wandb-summary.json": {"offset": 0, "content": [line(&summary)]}});
    body
}

fn line(items: &Items) -> String {
    let pair =
        |(name, value): (&String, &String)| format!("{}:{value}", Value::from(name.as_str()));
    format!("{{{}}}", Vec::from_iter(items.iter().map(pair)).join(","))
}
