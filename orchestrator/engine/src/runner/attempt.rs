//! One attempt, from the claim to the commit.

use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use store::{
    Attempt, AttemptFolder, Cause, Claim, End, Failure, JobFolder, Journal, Metrics, Outcome,
    Start, UsedCard,
};

use super::channel::ControlChannel;
use super::out_of_memory::is_out_of_memory;
use super::watch::{Inputs, Stop, Watched, watch};
use super::{AttemptResult, AttemptSpec, kill_leftovers, program};
use crate::exit::Exit;
use crate::machine;
use crate::workload::Workload;

/// File times come from a coarser clock than ours.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

pub fn run(
    order: &AttemptSpec,
    workload: &dyn Workload,
    line: &mut ControlChannel,
) -> anyhow::Result<AttemptResult> {
    let folder = order.store.job(order.job.id);
    order.store.check_room()?;
    let Some(claim) = folder.claim()? else {
        return Ok(AttemptResult::AlreadyClaimed);
    };
    let is_ours = match order.task() {
        Some((name, _)) => folder.awaits(name)?,
        None => folder.submission()?.is_none(),
    };
    if !is_ours {
        return Ok(AttemptResult::AlreadyClaimed);
    }
    let last = folder.last_attempt()?;
    let last_world_size = last.as_ref().and_then(|last| last.world_size);
    match last {
        Some(last) if last.success().is_some() => return Ok(AttemptResult::Ended(last.into())),
        Some(last) if last.failure().is_some() && last.number > order.known_attempt => {
            return Ok(AttemptResult::Ended(last.into()));
        }
        // Its runner was killed, and its processes may still be writing checkpoints.
        Some(last) if last.end.is_none() => kill_leftovers(&last)?,
        _ => {}
    }
    claim.check_quota()?;
    // On a node, Slurm has reserved them.
    let cards = if order.node.is_some() {
        &[]
    } else {
        &order.gpus[..]
    };
    let reservation = match order
        .reservations
        .reserve(cards, order.gpu_memory, order.tag)
    {
        Ok(Some(reservation)) => reservation,
        Ok(None) => return Ok(AttemptResult::GpuFull),
        Err(busy) if busy.kind() == std::io::ErrorKind::WouldBlock => {
            return Ok(AttemptResult::GpuFull);
        }
        Err(error) => return Err(error.into()),
    };
    let mut attempt = record(order, folder.latest_number()? + 1);
    if !order.job.is_built_in() {
        let start = claim.next_start(attempt.number, order.job.is_resumable())?;
        attempt.start = Some(start);
        attempt.world_size = last_world_size.filter(|_| start != Start::Fresh);
    }
    let (outcome, gpu_memory) = execute(order, workload, &claim, &mut attempt, line)?;
    drop(reservation);
    attempt.end = Some(End {
        at: store::now(),
        gpu_memory,
        outcome,
    });
    claim.commit(&attempt)?;
    // A user's program may keep its best model among its checkpoints, so those wait for `gc`.
    if attempt.success().is_some() && order.job.is_built_in() {
        claim.discard_checkpoints()?;
    }
    Ok(AttemptResult::Ended(attempt.into()))
}

fn record(order: &AttemptSpec, number: u32) -> Attempt {
    let cards = order.gpus.iter().cloned();
    Attempt {
        number,
        sweep: order.sweep,
        mark: order.tag.to_string(),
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
        started: store::now(),
        end: None,
        start: None,
        resumable: order.job.is_resumable(),
        world_size: None,
        notes: Vec::new(),
    }
}

/// Runs the job until all its processes are gone. Returns the outcome and the memory measured.
fn execute(
    order: &AttemptSpec,
    workload: &dyn Workload,
    claim: &Claim,
    attempt: &mut Attempt,
    line: &mut ControlChannel,
) -> anyhow::Result<(Outcome, Option<u64>)> {
    let folder = order.store.job(order.job.id);
    let files = claim.begin(attempt)?;
    let failed = |cause, message| Outcome::Failed(Failure::new(cause, message, files.tail()));
    let mut inputs = Inputs::new(order);
    if let Err(changed) = inputs.check() {
        return Ok((failed(Cause::InputChanged, changed.to_string()), None));
    }
    let mut command = program::prepare(order, workload, &files)?;
    if let Some(start) = attempt.start {
        command.envs(order.wandb.for_attempt(&folder, start != Start::Fresh)?);
    }
    let params = store::ParamsWatch::start(&order.job, &files.params());
    let job = match line.supervisor.spawn(&mut command, order.tag) {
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
        world_size,
        unclosed_files,
    } = watch(job, order, &files, &mut inputs, line)?;
    attempt.world_size = world_size.or(attempt.world_size);
    if !unclosed_files.is_empty() {
        let names = unclosed_files.iter().filter_map(|file| file.file_name());
        attempt.notes.push(format!(
            "{}: a background process still had it open when the job ended, so it may be incomplete",
            store::quoted_list(names.map(|name| name.display()))
        ));
    }
    let unused_parameter = params.finish(&order.job, &folder)?;
    let changed = match &stop {
        Some(Stop::InputChanged(message)) => Some(message.clone()),
        _ => inputs.check().err().map(|changed| changed.to_string()),
    };
    let is_worker = order.job.is_built_in();
    let outcome = match (changed, stop) {
        (Some(message), _) => {
            discard_if_tainted(claim, &folder, &files, attempt, inputs.last_good())?;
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
            claim.check_quota()?;
            let collected = workload
                .collect(order, &files)
                .map_err(|error| format!("{error:#}"));
            match collected.and_then(|()| read_result(&folder, attempt)) {
                Ok(metrics) => {
                    if let Some(note) = workload.unused_metrics_note()
                        && !metrics.is_empty()
                    {
                        attempt.notes.push(note.to_owned());
                    }
                    Outcome::Succeeded(metrics)
                }
                Err(message) => failed(Cause::Error, message),
            }
        }
        _ => Outcome::Failed(failure(status, files.tail())),
    };
    Ok((outcome, gpu_memory))
}

/// The metrics that the program has reported. The notes on them go into `attempt`.
fn read_result(folder: &JobFolder, attempt: &mut Attempt) -> Result<Metrics, String> {
    let read = || {
        if !folder.attempt(attempt.number).metrics().exists() {
            return Err("the program has deleted the file".to_owned());
        }
        let mut journal = Journal::default();
        let updated = journal.update(folder, attempt.number, u64::MAX);
        updated.map_err(|error| error.to_string())?;
        journal.result(attempt.world_size)
    };
    let reported = read().map_err(|cause| format!("ORCH_METRICS: {cause}"))?;
    attempt.notes.extend(reported.notes);
    Ok(reported.metrics)
}

fn failure(status: ExitStatus, tail: String) -> Failure {
    let cause = if is_out_of_memory(&tail) {
        Cause::OutOfMemory
    } else {
        Cause::Error
    };
    Failure::from_exit(cause, status, tail)
}

/// Files from after the change would carry it into the result, once the input is put back.
fn discard_if_tainted(
    claim: &Claim,
    folder: &JobFolder,
    files: &AttemptFolder,
    attempt: &Attempt,
    last_good: SystemTime,
) -> anyhow::Result<()> {
    let inherits_output = attempt.start.is_some();
    if written_since(&folder.checkpoints(), last_good)
        || inherits_output && written_since(files.out(), last_good)
    {
        claim.discard_progress(files)?;
    }
    Ok(())
}

/// Whether a file, or anything in a folder, has changed since `time`.
pub fn written_since(path: &Path, time: SystemTime) -> bool {
    store::modified_since(path, time - CLOCK_SLACK)
}
