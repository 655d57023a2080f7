//! `orch show`: prints the parameters, inputs and attempts of a job.

use anyhow::bail;
use diagnostic::UsageError;
use results::columns::grid;
use serde_json::json;
use store::{Attempt, Outcome, StartMode, Store};
use sweeps::{Fingerprint, Input};

use crate::names::{Found, find_sweep_or_job};
use crate::output::{Format, Overview, date, duration, emit, emit_json, say, size};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id, or a prefix of it
    job: String,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Prints one job's details, as text or JSON.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found { plan, job, .. } = find_sweep_or_job(store, Some(&args.job))?;
    let Some(position) = job else {
        let message = format!("`{}` is a sweep, not a job", args.job);
        bail!(UsageError::new(message).hint("`orch status --jobs` lists its jobs"));
    };
    let job = &plan.graph.jobs[position];
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let state = overview.job(position).status.as_str();
    let folder = store.job(job.id);
    let attempts = folder.attempts()?;
    let success = states[position].success();
    let output = success.map(|success| folder.attempt(success.attempt).out().to_owned());
    if let Some(success) = success
        && let Err(damage) = folder.verified_output(success)
    {
        say(&format!("warning: {damage}"));
    }
    if args.format == Format::Json {
        let inputs = plan.inputs_of(job).map(|(role, input)| {
            json!({
                "role": role,
                "path": input.path,
                "digest": input.digest(),
                "content": input.content,
            })
        });
        return Ok(emit_json(&json!({
            "id": job.id,
            "stage": job.stage,
            "state": state,
            "params": job.params,
            "command": job.argv().unwrap_or_default(),
            "needs": job.needs,
            "inputs": Vec::from_iter(inputs),
            "folder": folder.path(),
            "output": output,
            "attempts": attempts,
        }))?);
    }

    let mut fields = Fields::default();
    fields.add("job", job.id);
    fields.add("title", overview.titles.full(job));
    fields.add("state", state);
    fields.add("folder", folder.path().display());
    if let Some(output) = output {
        fields.add("output", output.display());
    } else if let Some(unfinished) = folder.current_output(folder.latest_attempt_number()?)? {
        fields.add("output so far", unfinished.display());
    }
    if let Some(argv) = job.argv() {
        fields.add("command", serde_json::to_string(&argv)?);
    }
    for (role, id) in &job.needs {
        fields.add(format!("needs {role}"), id);
    }
    fields.add("parameters", "");
    for (key, value) in &job.params {
        fields.add(format!("  {key}"), value);
    }
    for (role, input) in plan.inputs_of(job) {
        fields.add_input(role, input);
    }
    for attempt in &attempts {
        fields.add_attempt(attempt);
    }
    Ok(emit(grid(fields.0))?)
}

/// The rows of the output, each a name and a value. An indented name belongs to the row above.
#[derive(Default)]
struct Fields(Vec<Vec<String>>);

impl Fields {
    fn add(&mut self, name: impl Into<String>, value: impl ToString) {
        self.0.push(vec![name.into(), value.to_string()]);
    }

    /// Adds an input's path, and the digests or the commit that identify its content.
    fn add_input(&mut self, role: &str, input: &Input) {
        self.add(format!("input {role}"), input.path.display());
        match &input.content {
            Fingerprint::Folder { files, .. } => {
                for (name, digest) in files {
                    self.add(format!("  {name}"), digest);
                }
            }
            Fingerprint::Revision(commit) => self.add("  commit", commit),
            Fingerprint::File(_) | Fingerprint::Absent => self.add("  digest", input.digest()),
        }
    }

    /// Adds an attempt's outcome, host, devices, times, metrics and notes.
    fn add_attempt(&mut self, attempt: &Attempt) {
        let outcome = match attempt.end.as_ref().map(|end| &end.outcome) {
            Some(Outcome::Succeeded(_)) => "succeeded".to_owned(),
            Some(Outcome::Failed(failure)) => format!("failed: {}", failure.message),
            Some(Outcome::Stopped) => "stopped".to_owned(),
            None => "has not ended, or was cut off".to_owned(),
        };
        self.add(format!("attempt {}", attempt.number), outcome);
        self.add("  orch version", &attempt.version);
        let commit = attempt.git_commit.as_deref();
        self.add("  git commit", commit.unwrap_or("none"));
        self.add("  host", &attempt.host);
        self.add("  threads", attempt.threads);
        if let Some(id) = &attempt.slurm_job {
            self.add("  Slurm job", id);
        }
        for gpu in &attempt.gpus {
            let description = format!("GPU {}, {}, {}", gpu.index, gpu.name, gpu.uuid);
            self.add("  device", description);
        }
        if let Some(StartMode::Continued { .. }) = attempt.start {
            self.add("  continues", "the attempt before it");
        }
        self.add("  started", date(attempt.started));
        if let Some(end) = &attempt.end {
            let elapsed = duration(attempt.seconds());
            self.add("  ended", format!("{}, after {elapsed}", date(end.at)));
            if let Some(bytes) = end.gpu_memory {
                self.add("  GPU memory", size(bytes));
            }
        }
        if let Some(success) = attempt.success() {
            for (name, value) in success.metrics {
                self.add(format!("  metric {name}"), value.unwrap_or(f64::NAN));
            }
        }
        for note in &attempt.notes {
            self.add("  note", note);
        }
    }
}
