//! `orch doctor`.

use std::path::{Path, PathBuf};

use launch::Share;
use nix::unistd::{AccessFlags, access};
use protocol::corpus::known::CORPORA;
use protocol::hub::{Hub, ModelName};
use runs::{Store, grid};
use serde::Serialize;
use sweeps::{Overrides, Recipe};

use crate::coordinator::describe_load;
use crate::exit::Exit;
use crate::machine::{self, Gpus};
use crate::output::{Format, counted, emit, emit_json, size};
use crate::paper;
use crate::settings::{Flags, Folders, Settings};

/// The paper's backbone.
const BACKBONE: &str = "Qwen/Qwen3-0.6B";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check what this recipe needs, in place of the paper's corpora and backbone
    recipe: Option<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// Something is absent that not every sweep needs.
    Note,
    Problem,
}

#[derive(Debug, Default, Serialize)]
struct Findings(Vec<Finding>);

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    message: String,
}

impl Findings {
    fn add(&mut self, check: &'static str, verdict: Verdict, message: impl Into<String>) {
        self.0.push(Finding {
            check,
            verdict,
            message: message.into(),
        });
    }

    /// An error is a problem.
    fn judge<T, E: Into<anyhow::Error>>(
        &mut self,
        check: &'static str,
        result: Result<T, E>,
    ) -> Option<T> {
        result
            .map_err(|error| self.add(check, Verdict::Problem, crate::exit::explain(&error.into())))
            .ok()
    }
}

pub fn run(args: &Args, folders: &Folders) -> anyhow::Result<Exit> {
    let mut findings = Findings::default();
    let recipe = args.recipe.as_deref().map(Recipe::load).transpose()?;
    let layers: Vec<_> = recipe.iter().map(Recipe::settings).collect();
    let settings = findings
        .judge("settings", Settings::load(&layers, &Flags::default()))
        .unwrap_or_default();
    let gpus = check_gpus(&mut findings, &settings);
    let store = check_store(&mut findings, &folders.store);
    match (&recipe, &store) {
        (Some(recipe), Some(store)) => check_recipe(
            &mut findings,
            recipe,
            store,
            gpus.as_ref(),
            &settings,
            folders,
        ),
        _ => check_paper(&mut findings, &settings, folders),
    }
    match findings.judge("W&B", super::wandb::check(&settings)) {
        Some(Ok(message)) => findings.add("W&B", Verdict::Ok, message),
        Some(Err(message)) => findings.add("W&B", Verdict::Note, message),
        None => {}
    }
    match args.format {
        Format::Json => emit_json(&findings)?,
        Format::Table => emit(grid(findings.0.iter().flat_map(rows)))?,
    }
    let healthy = findings
        .0
        .iter()
        .all(|finding| finding.verdict != Verdict::Problem);
    Ok(if healthy { Exit::Done } else { Exit::Failed })
}

fn rows(finding: &Finding) -> impl Iterator<Item = Vec<String>> {
    let mut head = [
        format!("{:?}", finding.verdict).to_lowercase(),
        finding.check.to_owned(),
    ];
    finding.message.lines().map(move |line| {
        std::mem::take(&mut head)
            .into_iter()
            .chain([line.to_owned()])
            .collect()
    })
}

fn check_gpus(findings: &mut Findings, settings: &Settings) -> Option<Gpus> {
    match crate::paper::cuda_fault() {
        None => findings.add("CUDA", Verdict::Ok, "the driver, NVRTC, cuBLAS and the headers are there"),
        Some(fault) => findings.add(
            "CUDA",
            Verdict::Note,
            format!("{fault}\n(hint: until then the paper's methods train on the CPU only; your own programs can still be given GPUs)"),
        ),
    }
    let gpus = findings.judge("GPU", Gpus::find(&settings.devices))?;
    if gpus.cards.is_empty() {
        let message = format!(
            "{}\n(hint: `nvidia-smi` must list a card; without one, jobs run on {})",
            gpus.absence,
            counted(machine::cores(), "core")
        );
        findings.add("GPU", Verdict::Note, message);
        return Some(gpus);
    }
    let loads = findings
        .judge("GPU", machine::ledger().loads(&gpus.cards))
        .unwrap_or_default();
    for (card, load) in gpus.cards.iter().zip(loads) {
        let (verdict, state) = match load {
            Some(load) if load.admits(Share::Whole) => (Verdict::Ok, describe_load(load)),
            Some(load) => (
                Verdict::Note,
                format!(
                    "{}\n(hint: a job that needs all of it would wait)",
                    describe_load(load)
                ),
            ),
            None => (
                Verdict::Problem,
                "it does not answer\n(hint: see what `nvidia-smi` says)".to_owned(),
            ),
        };
        findings.add(
            "GPU",
            verdict,
            format!("{card}, {}, {}: {state}", card.name, card.uuid),
        );
    }
    Some(gpus)
}

fn check_store(findings: &mut Findings, root: &Path) -> Option<Store> {
    let store = findings.judge("store", Store::open(root))?;
    let nearest = store.root().ancestors().find(|folder| folder.exists())?;
    if !nearest.is_dir() || access(nearest, AccessFlags::W_OK).is_err() {
        findings.add(
            "store",
            Verdict::Problem,
            format!(
                "cannot write into {}\n(hint: choose another --store)",
                nearest.display()
            ),
        );
    } else if let Some(sweeps) = findings.judge("store", store.sweeps()) {
        findings.add(
            "store",
            Verdict::Ok,
            format!(
                "{} holds {}",
                store.root().display(),
                counted(sweeps.len(), "sweep")
            ),
        );
    }
    if let Some(free) = findings.judge("disk", store.check_room()) {
        findings.add("disk", Verdict::Ok, format!("{} free", size(free)));
    }
    Some(store)
}

fn check_recipe(
    findings: &mut Findings,
    recipe: &Recipe,
    store: &Store,
    gpus: Option<&Gpus>,
    settings: &Settings,
    folders: &Folders,
) {
    let (mut workload, host) = (
        paper::workload(settings, folders),
        machine::planning_host(store, true),
    );
    let Some(plan) = findings.judge(
        "recipe",
        sweeps::plan(recipe, &Overrides::default(), &mut workload, &host),
    ) else {
        return;
    };
    let Some(first) = findings.judge("recipe", super::rounds::decide(store, &plan)) else {
        return;
    };
    findings.add(
        "recipe",
        Verdict::Ok,
        format!(
            "{} from {}",
            counted(first.table_runs().count(), "run"),
            counted(first.jobs.len(), "job")
        ),
    );
    for file in &plan.missing {
        findings.add(
            "data",
            Verdict::Problem,
            format!(
                "{} is missing\n(hint: {})",
                file.path.display(),
                file.source
            ),
        );
    }
    for name in &plan.downloads {
        findings.add(
            "backbone",
            Verdict::Note,
            format!("{name} will be downloaded"),
        );
    }
    if let Some(gpus) = gpus {
        findings.judge("GPU", plan.jobs.iter().try_for_each(|job| gpus.check(job)));
    }
}

fn check_paper(findings: &mut Findings, settings: &Settings, folders: &Folders) {
    let data = settings.data_folder(folders);
    let mut absent = Vec::new();
    for known in &CORPORA {
        let Some(places) = findings.judge("data", data.places(known)) else {
            return;
        };
        match places.iter().find(|path| path.exists()) {
            Some(path) => findings.add(
                "data",
                Verdict::Ok,
                format!("{}: {}", known.name, path.display()),
            ),
            None => absent.push(known.name),
        }
    }
    if !absent.is_empty() {
        let hint = "`orch doctor RECIPE` names each file that a recipe needs, and its source";
        findings.add(
            "data",
            Verdict::Note,
            format!(
                "not in {}: {}\n(hint: {hint})",
                data.root.display(),
                absent.join(", ")
            ),
        );
    }
    match ModelName::parse(BACKBONE).and_then(|model| Hub::from_env().cached_commit(&model)) {
        Some(commit) => findings.add(
            "backbone",
            Verdict::Ok,
            format!("{BACKBONE} is in the cache, at {commit}"),
        ),
        None => findings.add(
            "backbone",
            Verdict::Note,
            format!("{BACKBONE} is not in the cache; the first sweep that needs it downloads it"),
        ),
    }
}
