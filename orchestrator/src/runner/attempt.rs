//! One attempt, from the claim to the commit.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use runs::{
    Attempt, AttemptFolder, Cause, Claim, End, Failure, JobFolder, Metrics, Outcome, UsedCard,
};

use super::line::Line;
use super::watch::{Inputs, Stop, Watched, watch};
use super::{Order, Reply, kill_leftovers, program};
use crate::exit::Exit;
use crate::machine;
use crate::paper::own::Exchange;

/// File times come from a coarser clock than ours.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

pub fn run(order: &Order, line: &mut Line) -> anyhow::Result<Reply> {
    let folder = order.store.job(order.job.id);
    order.store.check_room()?;
    let Some(claim) = folder.claim()? else {
        return Ok(Reply::Taken);
    };
    let is_ours = match order.task() {
        Some((name, _)) => folder.awaits(name)?,
        None => folder.submission()?.is_none(),
    };
    if !is_ours {
        return Ok(Reply::Taken);
    }
    let last = folder.attempts()?.pop();
    match last {
        Some(last) if last.success().is_some() => return Ok(Reply::Ended(last.into())),
        Some(last) if last.failure().is_some() && last.number > order.known_attempt => {
            return Ok(Reply::Ended(last.into()));
        }
        // Its runner was killed, and its processes may still be writing checkpoints.
        Some(last) if last.end.is_none() => kill_leftovers(&last)?,
        _ => {}
    }
    // On a node, Slurm has reserved them.
    let cards = if order.node.is_some() {
        &[]
    } else {
        &order.cards[..]
    };
    let reservation = match order.ledger.reserve(cards, order.share, order.mark) {
        Ok(Some(reservation)) => reservation,
        Ok(None) => return Ok(Reply::NoRoom),
        Err(busy) if busy.kind() == std::io::ErrorKind::WouldBlock => return Ok(Reply::NoRoom),
        Err(error) => return Err(error.into()),
    };
    let mut attempt = record(order, folder.latest_number()? + 1);
    let (outcome, gpu_memory) = execute(order, &claim, &attempt, line)?;
    drop(reservation);
    attempt.end = Some(End {
        at: runs::now(),
        gpu_memory,
        outcome,
    });
    claim.commit(&attempt)?;
    // A user's program may keep its best model among its checkpoints, so those wait for `gc`.
    if attempt.success().is_some() && order.job.command.is_empty() {
        claim.discard_checkpoints()?;
    }
    Ok(Reply::Ended(attempt.into()))
}

fn record(order: &Order, number: u32) -> Attempt {
    let cards = order.cards.iter().cloned();
    Attempt {
        number,
        sweep: order.sweep,
        mark: order.mark.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        git_commit: order.git_commit.clone(),
        host: machine::host(),
        slurm_job: order.task().map(|(_, id)| id.clone()),
        cards: cards
            .map(|card| UsedCard {
                index: card.index,
                uuid: card.uuid,
                name: card.name,
            })
            .collect(),
        threads: order.threads,
        started: runs::now(),
        end: None,
    }
}

/// Runs the job until all its processes are gone. Returns the outcome and the memory measured.
fn execute(
    order: &Order,
    claim: &Claim,
    attempt: &Attempt,
    line: &mut Line,
) -> anyhow::Result<(Outcome, Option<u64>)> {
    let folder = order.store.job(order.job.id);
    let files = claim.begin(attempt)?;
    let failed = |cause, message| {
        Outcome::Failed(Failure {
            cause,
            message,
            tail: files.tail(),
        })
    };
    let mut inputs = Inputs::new(order);
    if let Err(changed) = inputs.check() {
        return Ok((failed(Cause::InputChanged, changed.to_string()), None));
    }
    let mut command = program::prepare(order, claim, attempt.number)?;
    let params = runs::ParamsWatch::start(&order.job, &files.params());
    let job = match line.supervisor.spawn(&mut command, order.mark) {
        Ok(job) => job,
        Err(error) => {
            let message = format!(
                "cannot start `{}`: {error}",
                command.get_program().display()
            );
            return Ok((failed(Cause::Error, message), None));
        }
    };
    let Watched {
        status,
        stop,
        gpu_memory,
    } = watch(job, order, &files, &mut inputs, line)?;
    let unused_parameter = params.finish(&order.job, &folder)?;
    let changed = match &stop {
        Some(Stop::InputChanged(message)) => Some(message.clone()),
        _ => inputs.check().err().map(|changed| changed.to_string()),
    };
    let is_worker = order.job.command.is_empty();
    let outcome = match (changed, stop) {
        (Some(message), _) => {
            discard_if_tainted(claim, &folder, inputs.last_good())?;
            failed(Cause::InputChanged, message)
        }
        _ if is_worker && status.success() => Outcome::Succeeded(Metrics::new()),
        (_, Some(Stop::Timeout(limit))) => failed(
            Cause::Timeout,
            format!("timed out after {}", humantime::format_duration(limit)),
        ),
        // A program that saves and exits with 0 when it is told to stop has still not finished.
        (_, Some(_)) => Outcome::Stopped,
        _ if is_worker && status.code() == Some(Exit::Suspended as i32) => Outcome::Stopped,
        _ if status.success()
            && let Some(message) = unused_parameter =>
        {
            failed(Cause::UnusedParameter, message)
        }
        _ if status.success() => {
            // On a full disk, its last lines or files may have been lost without its noticing.
            order.store.check_not_full()?;
            let exchange = Exchange::of(&order.job, &order.store, files.out())?;
            let collected = exchange.iter().try_for_each(Exchange::collect);
            let collected = collected.map_err(|error| format!("{error:#}"));
            collected
                .and_then(|()| metrics(&files))
                .map_or_else(|message| failed(Cause::Error, message), Outcome::Succeeded)
        }
        _ => Outcome::Failed(failure(status, files.tail())),
    };
    Ok((outcome, gpu_memory))
}

fn metrics(files: &AttemptFolder) -> Result<Metrics, String> {
    let file = File::open(files.metrics()).map_err(|error| error.to_string());
    let metrics = file.and_then(|file| runs::read_metrics(BufReader::new(file)));
    metrics.map_err(|cause| format!("ORCH_METRICS: {cause}"))
}

fn failure(status: ExitStatus, tail: String) -> Failure {
    let ended = match status.code() {
        Some(code) => format!("exit status {code}"),
        None => format!("killed by signal {}", status.signal().unwrap_or_default()),
    };
    match tail.to_lowercase().contains("out of memory") {
        true => Failure {
            cause: Cause::OutOfMemory,
            message: format!("out of memory ({ended})"),
            tail,
        },
        false => Failure {
            cause: Cause::Error,
            message: ended,
            tail,
        },
    }
}

/// Checkpoints from after the change would carry it into the result, once the input is put back.
fn discard_if_tainted(
    claim: &Claim,
    folder: &JobFolder,
    last_good: SystemTime,
) -> anyhow::Result<()> {
    if written_since(&folder.checkpoints(), last_good) {
        claim.discard_checkpoints()?;
    }
    Ok(())
}

/// Whether a file, or anything in a folder, has changed since `time`.
pub fn written_since(path: &Path, time: SystemTime) -> bool {
    let Ok(found) = path.symlink_metadata() else {
        return false;
    };
    let below = || fs::read_dir(path).into_iter().flatten().flatten();
    found
        .modified()
        .is_ok_and(|modified| modified + CLOCK_SLACK >= time)
        || found.is_dir() && below().any(|entry| written_since(&entry.path(), time))
}
