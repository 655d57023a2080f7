//! Checks the paper's corpora and its backbone.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use cover_protocol::corpus::known::CORPORA;
use cover_protocol::settings::CorpusSource;
use cover_protocol::{DataFolder, prepare};
use diagnostic::Diagnostic;
use engine::settings::{Folders, Settings};
use formats::hub::{Hub, ModelName};
use rayon::prelude::*;
use sha2::{Digest, Sha256};
use sweeps::Plan;

use crate::commands::doctor::Findings;
use crate::paper::data_folder;

/// The backbone that the paper uses.
const BACKBONE: &str = "Qwen/Qwen3-0.6B";

/// Checks the paper's corpora that a plan reads.
pub fn check_plan_inputs(
    findings: &mut Findings,
    plan: &Plan,
    settings: &Settings,
    folders: &Folders,
) {
    let is_read = |path: &Path| {
        let path = std::path::absolute(path).unwrap_or_default();
        path.exists() && plan.graph.inputs.iter().any(|input| input.path == path)
    };
    check_corpora(findings, &data_folder(settings, folders), is_read);
}

/// Checks all the paper's corpora and its backbone, for `orch doctor` without a recipe.
pub fn check_default_inputs(findings: &mut Findings, settings: &Settings, folders: &Folders) {
    let data = data_folder(settings, folders);
    let absent = check_corpora(findings, &data, Path::exists);
    if !absent.is_empty() {
        let message = format!("not in {}: {}", data.root.display(), absent.join(", "));
        let hint = "`orch doctor RECIPE` names each file that a recipe needs, and its source";
        findings.note("data", Diagnostic::new(message).hint(hint));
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

/// Verifies the first file of each corpus for which `wanted` holds. Returns the names of the corpora
/// that have no such file.
fn check_corpora(
    findings: &mut Findings,
    data: &DataFolder,
    wanted: impl Fn(&Path) -> bool,
) -> Vec<&'static str> {
    let mut present = Vec::new();
    let mut absent = Vec::new();
    for known in &CORPORA {
        let Some(places) = findings.value_or_problem("data", data.places(known)) else {
            return Vec::new();
        };
        match places.into_iter().find(|path| wanted(path)) {
            Some(path) => present.push((known, path)),
            None => absent.push(known.name),
        }
    }
    let checksums: Vec<_> = present
        .par_iter()
        .map(|(known, path)| verify(path, known.sha256))
        .collect();
    for ((known, path), checksum) in present.iter().zip(checksums) {
        let file = format!("{}: {}", known.name, path.display());
        match findings.value_or_problem("data", checksum) {
            Some(Checksum::Matches) => findings.ok("data", file + " has the published SHA-256"),
            Some(Checksum::Differs) => {
                let message = file
                    + " lacks the published SHA-256, so results may not compare with the paper's";
                let hint = format!("unless it is your own, get it again from {}", known.source);
                findings.note("data", Diagnostic::new(message).hint(hint));
            }
            Some(Checksum::NotPublished) => {
                findings.ok("data", file + " (no checksum is published)")
            }
            None => {}
        }
    }
    absent
}

/// How a corpus file compares with its published SHA-256.
#[derive(Debug, PartialEq, Eq)]
enum Checksum {
    Matches,
    Differs,
    NotPublished,
}

/// Compares a corpus file with its `published` SHA-256. Fails if the file is not a readable corpus.
fn verify(path: &Path, published: Option<&str>) -> anyhow::Result<Checksum> {
    // Checksums are published only for the pickles, not for the authors' processed files.
    if CorpusSource::from_path(path) == CorpusSource::Processed {
        prepare::processed_frames(path)?;
        return Ok(Checksum::NotPublished);
    }
    prepare::inspect_pickle(path)?;
    Ok(match published {
        Some(published) if sha256(path)? == published => Checksum::Matches,
        Some(_) => Checksum::Differs,
        None => Checksum::NotPublished,
    })
}

/// The file's SHA-256, in hexadecimal.
fn sha256(path: &Path) -> std::io::Result<String> {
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
    fn a_corpus_is_compared_with_its_published_checksum() {
        let pickle = "../tests/golden/cover/e2e/data/raw/MOSI/aligned_50.pkl";
        // From `sha256sum`.
        let own = "887b41b20c9438f31a5f6ecbd24173cde679cd2bf080fa7cf0a810687da8202b";
        let verdict = |sum| verify(pickle.as_ref(), sum).unwrap();
        let verdicts = [Some(own), CORPORA[0].sha256, None].map(verdict);
        assert_eq!(
            verdicts,
            [Checksum::Matches, Checksum::Differs, Checksum::NotPublished]
        );
    }
}
