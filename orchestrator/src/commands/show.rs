//! `orch show`.

use serde_json::json;
use store::{Attempt, Outcome, Start, Store, grid};
use sweeps::{Content, Input};

use super::overview::Overview;
use crate::exit::refuse;
use crate::names::{Found, find_sweep_or_job};
use crate::output::{Format, date, duration, emit, emit_json, say, size};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id, or its start
    job: String,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

type Rows = Vec<(String, String)>;

fn row(name: impl Into<String>, value: impl ToString) -> (String, String) {
    (name.into(), value.to_string())
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found {
        plan,
        job: Some(position),
        ..
    } = find_sweep_or_job(store, Some(&args.job))?
    else {
        refuse!(
            "`{}` is a sweep, not a job\n(hint: `orch status --jobs` lists its jobs)",
            args.job
        );
    };
    let job = &plan.graph.jobs[position];
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let state = overview.word(position);
    let folder = store.job(job.id);
    let attempts = folder.attempts()?;
    let output = states[position]
        .success()
        .map(|success| folder.attempt(success.attempt).out().to_owned());
    let check = states[position].success().map(|done| folder.output(done));
    if let Some(Err(damage)) = check {
        say(&format!("warning: {damage}"));
    }
    if args.format == Format::Json {
        let input = |(role, input): (&str, &Input)| json!({"role": role, "path": input.path, "digest": input.digest(), "content": input.content});
        return Ok(emit_json(&json!({
            "id": job.id,
            "stage": job.stage,
            "state": state,
            "params": job.params,
            "command": job.argv().unwrap_or_default(),
            "needs": job.needs,
            "inputs": plan.inputs_of(job).map(input).collect::<Vec<_>>(),
            "folder": folder.path(),
            "output": output,
            "attempts": attempts,
        }))?);
    }
    let mut rows = vec![
        row("job", job.id),
        row("title", overview.titles.of(job)),
        row("state", state),
    ];
    rows.push(row("folder", folder.path().display()));
    match output {
        Some(output) => rows.push(row("output", output.display())),
        None => {
            let unfinished = folder.current_output(folder.latest_number()?)?;
            rows.extend(unfinished.map(|path| row("output so far", path.display())));
        }
    }
    if let Some(argv) = job.argv() {
        rows.push(row("command", serde_json::to_string(&argv)?));
    }
    rows.extend(
        job.needs
            .iter()
            .map(|(role, id)| row(format!("needs {role}"), id)),
    );
    rows.push(row("parameters", ""));
    rows.extend(
        job.params
            .iter()
            .map(|(key, value)| row(format!("  {key}"), value)),
    );
    rows.extend(
        plan.inputs_of(job)
            .flat_map(|(role, input)| input_rows(role, input)),
    );
    rows.extend(attempts.iter().flat_map(attempt_rows));
    Ok(emit(grid(
        rows.into_iter().map(|(name, value)| vec![name, value]),
    ))?)
}

fn input_rows(role: &str, input: &Input) -> Rows {
    let mut rows = vec![row(format!("input {role}"), input.path.display())];
    match &input.content {
        Content::Folder { files, .. } => rows.extend(
            files
                .iter()
                .map(|(name, digest)| row(format!("  {name}"), digest)),
        ),
        Content::Revision(commit) => rows.push(row("  commit", commit)),
        Content::File(_) | Content::Absent => rows.push(row("  digest", input.digest())),
    }
    rows
}

fn attempt_rows(attempt: &Attempt) -> Rows {
    let outcome = match attempt.end.as_ref().map(|end| &end.outcome) {
        Some(Outcome::Succeeded(_)) => "succeeded".to_owned(),
        Some(Outcome::Failed(failure)) => format!("failed: {}", failure.message),
        Some(Outcome::Stopped) => "stopped".to_owned(),
        None => "has not ended, or was cut off".to_owned(),
    };
    let mut rows = vec![
        row(format!("attempt {}", attempt.number), outcome),
        row("  orch version", &attempt.version),
        row(
            "  git commit",
            attempt.git_commit.as_deref().unwrap_or("none"),
        ),
        row("  host", &attempt.host),
        row("  threads", attempt.threads),
    ];
    rows.extend(attempt.slurm_job.iter().map(|id| row("  Slurm job", id)));
    rows.extend(attempt.cards.iter().map(|card| {
        row(
            "  card",
            format!("GPU {}, {}, {}", card.index, card.name, card.uuid),
        )
    }));
    if let Some(Start::Continued { .. }) = attempt.start {
        rows.push(row("  continues", "the attempt before it"));
    }
    rows.push(row("  started", date(attempt.started)));
    if let Some(end) = &attempt.end {
        rows.push(row(
            "  ended",
            format!("{}, after {}", date(end.at), duration(attempt.seconds())),
        ));
        rows.extend(end.gpu_memory.map(|bytes| row("  GPU memory", size(bytes))));
    }
    let metrics = attempt
        .success()
        .into_iter()
        .flat_map(|success| success.metrics);
    rows.extend(
        metrics.map(|(name, value)| row(format!("  metric {name}"), value.unwrap_or(f64::NAN))),
    );
    rows.extend(attempt.notes.iter().map(|note| row("  note", note)));
    rows
}
