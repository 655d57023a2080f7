//! The file that `wandb sync` reads: protobuf records, framed as in LevelDB's log.

use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use prost::{Message, Oneof};

use super::ledger::{Entry, new_id};
use super::{Ending, Items, Project, Sent, Snapshot};
use store::{IoContext, Store, StoreError};

/// ":W&B", the magic number and the version.
const HEADER: [u8; 7] = *b":W&B\xe1\xbe\0";
const BLOCK: usize = 32_768;
/// A checksum, a length and a kind.
const CHUNK_HEADER: usize = 7;

/// Writes a run into a folder of its own below `out`, unless that is there. `None` if the run has
/// not ended: `wandb sync` would send all of a longer file again.
pub fn export(
    store: &Store,
    project: &Project,
    run: &Snapshot,
    out: &Path,
) -> Result<Option<Sent>, StoreError> {
    let Some(ending) = &run.ending else {
        return Ok(None);
    };
    let Some(mut entry) = Entry::open(store, project, run)? else {
        return Ok(Some(Sent::Busy));
    };
    let id = match (&entry.record.exported, &entry.record.entity) {
        (Some((at, id)), _) if *at == ending.at => id.clone(),
        // A later upload then finds the run that this file has made.
        (None, None) => entry.record.id.clone(),
        // The server may have lines under the old id, and `wandb sync` would repeat them.
        _ => new_id(),
    };
    entry.record.exported = Some((ending.at, id.clone()));
    entry.save()?;
    let started = UNIX_EPOCH + Duration::from_secs(run.started as u64);
    let date = humantime::format_rfc3339_seconds(started).to_string();
    let date = date.replace(['-', ':', 'Z'], "").replace('T', "_");
    let folder = out.join(format!("offline-run-{date}-{id}"));
    let file = folder.join(format!("run-{id}.wandb"));
    if file.exists() {
        return Ok(Some(Sent::Nothing));
    }
    let mut bytes = HEADER.to_vec();
    for body in records(project, id, run, ending) {
        frame(&Record { body: Some(body) }.encode_to_vec(), &mut bytes);
    }
    fs::create_dir_all(&folder).io_context("create", &folder)?;
    store::save(&file, &bytes).map(|()| Some(Sent::News))
}

fn records(
    project: &Project,
    id: String,
    run: &Snapshot,
    ending: &Ending,
) -> impl Iterator<Item = Body> {
    let config = run
        .config
        .iter()
        .map(|(key, value)| (key.clone(), value.to_string()));
    let first = Body::Run(Box::new(Run {
        id,
        entity: project.entity.clone().unwrap_or_default(),
        project: project.name.clone(),
        config: Some(values(config.collect(), None)),
        group: run.group.clone(),
        name: run.name.clone(),
        tags: vec![run.tag.clone()],
        started: Some(Number {
            value: run.started as i64,
        }),
    }));
    let history = (0..)
        .zip(run.rows(0))
        .map(|(step, row)| Body::History(values(row, Some(step))));
    let exit = Exit {
        code: ending.exit_code,
        seconds: ending.seconds as i32,
    };
    // Without `Final`, releases of `wandb sync` up to 0.28 report every run as a success.
    let last = [
        Body::Summary(values(run.summary(), None)),
        Body::Exit(exit),
        Body::Final(()),
    ];
    [first].into_iter().chain(history).chain(last)
}

fn values(items: Items, step: Option<i64>) -> Values {
    Values {
        items: items
            .into_iter()
            .map(|(key, json)| Item { key, json })
            .collect(),
        step: step.map(|value| Number { value }),
    }
}

/// Appends a record in chunks that never cross the end of a block.
fn frame(mut record: &[u8], file: &mut Vec<u8>) {
    let mut is_first = true;
    while is_first || !record.is_empty() {
        if BLOCK - file.len() % BLOCK < CHUNK_HEADER {
            file.resize(file.len().next_multiple_of(BLOCK), 0);
        }
        let room = BLOCK - file.len() % BLOCK - CHUNK_HEADER;
        let (chunk, rest) = record.split_at(room.min(record.len()));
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
        (record, is_first) = (rest, false);
    }
}

// The fields that we use of wandb_internal.proto, by their numbers there.

#[derive(Message)]
struct Record {
    #[prost(oneof = "Body", tags = "2, 3, 17, 18, 20")]
    body: Option<Body>,
}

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

#[derive(Message)]
struct Values {
    #[prost(message, repeated, tag = 1)]
    items: Vec<Item>,
    /// Only in a history's row.
    #[prost(message, tag = 2)]
    step: Option<Number>,
}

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
        // Too little room for a header is padded; room for only a header gets an empty chunk.
        for (left, start, kind, length) in
            [(6, BLOCK, 1, 3), (7, BLOCK - 7, 2, 0), (9, BLOCK - 9, 2, 2)]
        {
            let mut file = vec![1; BLOCK - left];
            frame(b"abc", &mut file);
            assert_eq!(file[start + 4..start + 7], [length, 0, kind]);
            assert_eq!(
                (file[BLOCK + 6], file.last()),
                (if kind == 1 { 1 } else { 4 }, Some(&b'c'))
            );
        }
    }
}
