//! The checks of what sweeps read: a recipe, the corpora and the backbone.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use cover_protocol::corpus::known::{CORPORA, Known};
use cover_protocol::settings::CorpusSource;
use cover_protocol::{DataFolder, prepare};
use formats::hub::{Hub, ModelName};
use rayon::prelude::*;
use sha2::{Digest, Sha256};
use store::Store;
use sweeps::{Missing, Overrides, Plan, Recipe};

use super::Findings;
use crate::commands::rounds;
use crate::output::counted;
use crate::settings::{Folders, Settings};
use crate::{built_in, machine, paper};

/// The paper's backbone.
const BACKBONE: &str = "Qwen/Qwen3-0.6B";

/// Gives the recipe's plan, if it has one.
pub fn check_recipe(
    findings: &mut Findings,
    recipe: &Recipe,
    store: &Store,
    settings: &Settings,
    folders: &Folders,
) -> Option<Plan> {
    let mut workload = paper::workload(settings, folders);
    let host = machine::planning_host(store, true);
    let plan = built_in::plan(recipe, &Overrides::default(), &mut workload, &host);
    let plan = findings.judge("recipe", plan)?;
    let first = findings.judge("recipe", rounds::decide(store, &plan))?;
    let runs = counted(first.table_runs().count(), "run");
    findings.ok(
        "recipe",
        format!("{runs} from {}", counted(first.graph.jobs.len(), "job")),
    );
    let is_read = |path: &Path| {
        let path = std::path::absolute(path).unwrap_or_default();
        path.exists() && plan.graph.inputs.iter().any(|input| input.path == path)
    };
    check_corpora(findings, &paper::data_folder(settings, folders), is_read);
    for Missing { path, source } in &plan.preview.missing {
        findings.problem(
            "data",
            format!("{} is missing\n(hint: {source})", path.display()),
        );
    }
    for name in &plan.preview.downloads {
        findings.note("backbone", format!("{name} will be downloaded"));
    }
    Some(plan)
}

pub fn check_paper(findings: &mut Findings, data: &DataFolder) {
    let absent = check_corpora(findings, data, Path::exists);
    if !absent.is_empty() {
        let (folder, absent) = (data.root.display(), absent.join(", "));
        let hint = "`orch doctor RECIPE` names each file that a recipe needs, and its source";
        findings.note("data", format!("not in {folder}: {absent}\n(hint: {hint})"));
    }
    match ModelName::parse(BACKBONE).and_then(|model| Hub::from_env().cached_commit(&model)) {
        Some(commit) => findings.ok(
            "backbone",
            format!("{BACKBONE} is in the cache, at {commit}"),
        ),
        None => findings.note(
            "backbone",
            format!("{BACKBONE} is not in the cache; the first sweep that needs it downloads it"),
        ),
    }
}

/// Checks each corpus's first `wanted` file, and names the corpora that have none.
fn check_corpora(
    findings: &mut Findings,
    data: &DataFolder,
    wanted: impl Fn(&Path) -> bool,
) -> Vec<&'static str> {
    let (mut present, mut absent) = (Vec::new(), Vec::new());
    for known in &CORPORA {
        let Some(places) = findings.judge("data", data.places(known)) else {
            return Vec::new();
        };
        match places.into_iter().find(|path| wanted(path)) {
            Some(path) => present.push((known, path)),
            None => absent.push(known.name),
        }
    }
    let examine = |(known, path): &(&Known, PathBuf)| is_published(path, known.sha256);
    let verdicts: Vec<_> = present.par_iter().map(examine).collect();
    for ((known, path), verdict) in present.iter().zip(verdicts) {
        let file = format!("{}: {}", known.name, path.display());
        match findings.judge("data", verdict) {
            Some(Some(true)) => findings.ok("data", file + " has the published SHA-256"),
            Some(Some(false)) => findings.note(
                "data",
                format!(
                    "{file} lacks the published SHA-256, so results may not compare with the paper's\n\
                     (hint: unless it is your own, get it again from {})",
                    known.source
                ),
            ),
            Some(None) => findings.ok("data", file + " (no checksum is published)"),
            None => {}
        }
    }
    absent
}

/// Whether a corpus's file has the published sum, if there is one for such a file. One that
/// cannot be read as a corpus is an error.
fn is_published(path: &Path, sha256: Option<&str>) -> anyhow::Result<Option<bool>> {
    if CorpusSource::of(path) == CorpusSource::Processed {
        return prepare::processed_frames(path).map(|_| None);
    }
    prepare::survey(path)?;
    let compare = |wanted| Ok(sum(path)? == wanted);
    sha256.map(compare).transpose()
}

fn sum(path: &Path) -> std::io::Result<String> {
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    let mut hasher = Sha256::new();
    while let block @ [_, ..] = file.fill_buf()? {
        let length = block.len();
        hasher.update(block);
        file.consume(length);
    }
    Ok(format!("{:x}", hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_file_with_the_published_sum_is_taken_for_it() {
        let pickle = "../tests/golden/cover/e2e/data/raw/MOSI/aligned_50.pkl";
        // From `sha256sum`.
        let own = "887b41b20c9438f31a5f6ecbd24173cde679cd2bf080fa7cf0a810687da8202b";
        let verdict = |sum| is_published(pickle.as_ref(), sum).unwrap();
        let verdicts = [Some(own), CORPORA[0].sha256, None].map(verdict);
        assert_eq!(verdicts, [Some(true), Some(false), None]);
    }
}
