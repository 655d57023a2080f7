//! Writes W&B's offline files, which `wandb sync` uploads: protobuf records, framed as in LevelDB's
//! log.

use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use prost::{Message, Oneof};
use store::{IoContext, Store, StoreError};

use crate::record::{LockedRecord, new_run_id};
use crate::{JsonFields, Project, RunData, RunEnd, SendStatus, SweepRuns};

/// ":W&B", the magic number and the version.
const FILE_HEADER: [u8; 7] = *b":W&B\xe1\xbe\0";
const BLOCK_BYTES: usize = 32_768;
/// The size of a chunk's header: a checksum, a length and a chunk type.
const CHUNK_HEADER_BYTES: usize = 7;

/// How many runs [`export`] has written, and how many it has skipped for each reason.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExportCounts {
    pub written: usize,
    /// The runs whose file already existed.
    pub existing: usize,
    /// The runs that another process is sending.
    pub busy: usize,
    /// The runs that have not ended.
    pub unfinished: usize,
}

/// Writes each of a sweep's ended runs to its own folder below `out`, and calls `on_progress` after
/// each run. An unfinished run is skipped, because `wandb sync` would repeat its rows when the file
/// has grown.
pub fn export(
    mut runs: SweepRuns,
    project: &Project,
    out: &Path,
    on_progress: &dyn Fn(),
) -> anyhow::Result<ExportCounts> {
    let store = runs.store().clone();
    let mut counts = ExportCounts::default();
    runs.visit(|run| {
        match &run.end {
            None => counts.unfinished += 1,
            Some(end) => match export_run(&store, project, run, end, out)? {
                SendStatus::Sent => counts.written += 1,
                SendStatus::UpToDate => counts.existing += 1,
                SendStatus::Busy => counts.busy += 1,
            },
        }
        on_progress();
        Ok(true)
    })?;
    Ok(counts)
}

/// Writes one ended run as an offline folder in `out`, unless it is there already or is locked.
fn export_run(
    store: &Store,
    project: &Project,
    run: &RunData,
    end: &RunEnd,
    out: &Path,
) -> Result<SendStatus, StoreError> {
    let Some(mut locked) = LockedRecord::open(store, project, run)? else {
        return Ok(SendStatus::Busy);
    };
    let id = match (&locked.record.exported, &locked.record.entity) {
        (Some((at, id)), _) if *at == end.at => id.clone(),
        // With the record's own id, a later upload finds the run that this file has created.
        (None, None) => locked.record.id.clone(),
        // The server may have lines under the old id, and `wandb sync` would repeat them.
        _ => new_run_id(),
    };
    locked.record.exported = Some((end.at, id.clone()));
    locked.save()?;
    let started = UNIX_EPOCH + Duration::from_secs(run.started as u64);
    let date = humantime::format_rfc3339_seconds(started).to_string();
    let date = date.replace(['-', ':', 'Z'], "").replace('T', "_");
    let folder = out.join(format!("offline-run-{date}-{id}"));
    let file = folder.join(format!("run-{id}.wandb"));
    if file.exists() {
        return Ok(SendStatus::UpToDate);
    }
    let mut bytes = FILE_HEADER.to_vec();
    for body in records(project, id, run, end) {
        append_record(&Record { body: Some(body) }.encode_to_vec(), &mut bytes);
    }
    fs::create_dir_all(&folder).io_context("create", &folder)?;
    store::save(&file, &bytes)?;
    Ok(SendStatus::Sent)
}

/// The records of a run's file, in order.
fn records(
    project: &Project,
    id: String,
    run: &RunData,
    end: &RunEnd,
) -> impl Iterator<Item = Body> {
    let config = run
        .config
        .iter()
        .map(|(key, value)| (key.clone(), value.to_string()));
    let first = Body::Run(Box::new(Run {
        id,
        entity: project.entity.clone().unwrap_or_default(),
        project: project.name.clone(),
        config: Some(to_values(config.collect(), None)),
        group: run.group.clone(),
        name: run.name.clone(),
        tags: vec![run.tag.clone()],
        started: Some(Number {
            value: run.started as i64,
        }),
    }));
    let history = (0..)
        .zip(run.rows(0))
        .map(|(step, row)| Body::History(to_values(row, Some(step))));
    let exit = Exit {
        code: end.exit_code,
        seconds: end.seconds as i32,
    };
    // Without `Final`, releases of `wandb sync` up to 0.28 report every run as a success.
    let last = [
        Body::Summary(to_values(run.summary(), None)),
        Body::Exit(exit),
        Body::Final(()),
    ];
    [first].into_iter().chain(history).chain(last)
}

/// The fields as the protobuf message of a config, a history row or a summary.
fn to_values(items: JsonFields, step: Option<i64>) -> Values {
    Values {
        items: items
            .into_iter()
            .map(|(key, json)| Item { key, json })
            .collect(),
        step: step.map(|value| Number { value }),
    }
}

/// Appends a record in chunks that never cross the end of a block.
fn append_record(mut record: &[u8], file: &mut Vec<u8>) {
    let mut is_first = true;
    while is_first || !record.is_empty() {
        if BLOCK_BYTES - file.len() % BLOCK_BYTES < CHUNK_HEADER_BYTES {
            file.resize(file.len().next_multiple_of(BLOCK_BYTES), 0);
        }
        let room = BLOCK_BYTES - file.len() % BLOCK_BYTES - CHUNK_HEADER_BYTES;
        let (chunk, rest) = record.split_at(room.min(record.len()));
        // LevelDB's chunk types: FULL, FIRST, MIDDLE and LAST.
        let kind = match (is_first, rest.is_empty()) {
            (true, true) => 1,
            (true, false) => 2,
            (false, false) => 3,
            (false, true) => 4,
        };
        let checked = [&[kind], chunk].concat();
        file.extend(crc32fast::hash(&checked).to_le_bytes());
        file.extend((chunk.len() as u16).to_le_bytes());
        file.extend(checked);
        record = rest;
        is_first = false;
    }
}

// The messages of W&B's wandb_internal.proto, reduced to the fields that orch writes.

/// One entry of an offline run file.
#[derive(Message)]
struct Record {
    #[prost(oneof = "Body", tags = "2, 3, 17, 18, 20")]
    body: Option<Body>,
}

/// What a [`Record`] holds.
#[derive(Oneof)]
enum Body {
    #[prost(message, tag = 2)]
    History(Values),
    #[prost(message, tag = 3)]
    Summary(Values),
    #[prost(message, boxed, tag = 17)]
    Run(Box<Run>),
    #[prost(message, tag = 18)]
    Exit(Exit),
    #[prost(message, tag = 20)]
    Final(()),
}

/// A run's identity and configuration.
#[derive(Message)]
struct Run {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(string, tag = 2)]
    entity: String,
    #[prost(string, tag = 3)]
    project: String,
    #[prost(message, tag = 4)]
    config: Option<Values>,
    #[prost(string, tag = 6)]
    group: String,
    #[prost(string, tag = 8)]
    name: String,
    #[prost(string, repeated, tag = 10)]
    tags: Vec<String>,
    #[prost(message, tag = 17)]
    started: Option<Number>,
}

/// A history row, a summary or a configuration.
#[derive(Message)]
struct Values {
    #[prost(message, repeated, tag = 1)]
    items: Vec<Item>,
    /// Set only for a history row.
    #[prost(message, tag = 2)]
    step: Option<Number>,
}

/// A key, and its value as JSON text.
#[derive(Message)]
struct Item {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 16)]
    json: String,
}

/// A step, or a time in seconds.
#[derive(Message)]
struct Number {
    #[prost(int64, tag = 1)]
    value: i64,
}

/// A run's exit code and duration.
#[derive(Message)]
struct Exit {
    #[prost(int32, tag = 1)]
    code: i32,
    #[prost(int32, tag = 2)]
    seconds: i32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_chunk_crosses_the_end_of_a_block() {
        // A space too small for a header is padded. A space that fits only a header gets an empty
        // chunk.
        for (left, start, kind, length) in [
            (6, BLOCK_BYTES, 1, 3),
            (7, BLOCK_BYTES - 7, 2, 0),
            (9, BLOCK_BYTES - 9, 2, 2),
        ] {
            let mut file = vec![1; BLOCK_BYTES - left];
            append_record(b"abc", &mut file);
            assert_eq!(file[start + 4..start + 7], [length, 0, kind]);
            assert_eq!(
                (file[BLOCK_BYTES + 6], file.last()),
                (if kind == 1 { 1 } else { 4 }, Some(&b'c'))
            );
        }
    }
}
