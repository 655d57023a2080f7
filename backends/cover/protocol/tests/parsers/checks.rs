//! Invariants that must hold for any input to a parser. The fuzzer in `fuzz/` runs these too.
//!
//! Each function returns whether the input was accepted.

use std::fs;
use std::path::Path;

use cover_protocol::corpus::{Corpus, LabelRange};
use cover_protocol::{CoverPlanner, DataFolder, prepare};
use formats::hub::Hub;
use formats::torch::StateDictFile;
use sweeps::{Overrides, Plan, PlanContext, Recipe};
use tempfile::TempDir;

const UNIT: LabelRange = LabelRange::symmetric(1.0);

/// A pickle either becomes a corpus that opens and matches its summary, or leaves no file behind.
pub fn pickle(bytes: &[u8]) -> bool {
    with_file(bytes, |input| {
        let survey = prepare::inspect_pickle(input);
        let corpus = converted(input, |out| {
            prepare::from_pickle(input, "custom", UNIT, 3, out)
        });
        if let Some(corpus) = &corpus {
            assert_eq!(survey.unwrap().train_samples, corpus.train().len());
        }
        corpus.is_some()
    })
}

/// A `.pt` file that opens as a state dict has complete tensors. As a processed corpus, it must
/// meet the same invariants as a pickle.
pub fn torch(bytes: &[u8]) -> bool {
    with_file(bytes, |input| {
        let archive = StateDictFile::open(input);
        if let Ok(archive) = &archive {
            for name in archive.names() {
                let tensor = archive.tensor(name).unwrap();
                assert_eq!(tensor.values.len(), tensor.shape.iter().product::<usize>());
                assert!(tensor.values.len() <= bytes.len());
            }
        }
        let corpus = prepare::processed_frames(input).ok().and_then(|frames| {
            converted(input, |out| {
                prepare::from_processed(input, "sims", UNIT, frames, out)
            })
        });
        archive.is_ok() || corpus.is_some()
    })
}

/// A recipe gives a valid plan, or an error that can be rendered. Lines of `---` separate the
/// recipe, a `table1.toml` in the same folder, and each `--set`.
pub fn recipe(text: &str) -> bool {
    // A recipe can name any file, so skip inputs that might read outside the temporary folder.
    let outside_paths = ["\"/", "'/", "\n/", "=/", " /", "~", "..", "\\"];
    if outside_paths.iter().any(|path| text.contains(path)) {
        return false;
    }
    let mut parts = text.split("\n---\n");
    with_file(parts.next().unwrap_or_default().as_bytes(), |input| {
        let beside = |name| input.with_file_name(name);
        fs::write(beside("table1.toml"), parts.next().unwrap_or_default()).unwrap();
        let overrides = Overrides {
            set: parts.map(String::from).collect(),
            only: Vec::new(),
        };
        let data = DataFolder {
            root: beside("data"),
            ..DataFolder::default()
        };
        let cache = beside("hub").display().to_string();
        let hub = Hub::from_variables(|name| (name == "HF_HOME").then(|| cache.clone()));
        let context = PlanContext {
            store: beside("store"),
            digests: beside("digests"),
            dry_run: true,
        };
        let mut planner = command::CommandPlanner::new(CoverPlanner::with_hub(data, false, hub));
        Recipe::load(input)
            .and_then(|recipe| sweeps::plan(&recipe, &overrides, &mut planner, &context))
            .map(|plan| assert_valid_plan(&plan))
            .map_err(|error| assert_renders(&error))
            .is_ok()
    })
}

fn assert_valid_plan(plan: &Plan) {
    let mut earlier = std::collections::HashSet::new();
    for job in &plan.graph.jobs {
        assert!(job.needs.values().all(|id| earlier.contains(id)));
        assert!(earlier.insert(job.id));
    }
    let mut read = plan.all_runs().flat_map(|run| run.jobs.values());
    assert!(read.all(|id| earlier.contains(id)));
    let stored: Plan = serde_json::from_slice(&serde_json::to_vec(plan).unwrap()).unwrap();
    assert_eq!(stored.id(), plan.id());
    let decided = plan.decide::<()>(&mut |_, _| Ok(Some(0.0))).unwrap();
    assert!(
        decided.search.pending.is_empty() && decided.table_runs().all(|run| !run.jobs.is_empty())
    );
}

fn assert_renders(error: &sweeps::RecipeError) {
    let mut shown = String::new();
    let handler = miette::GraphicalReportHandler::new();
    handler.render_report(&mut shown, error).unwrap();
    assert!(!shown.contains("Failed to read contents"), "{shown}");
}

fn with_file(bytes: &[u8], check: impl FnOnce(&Path) -> bool) -> bool {
    let folder = TempDir::new().unwrap();
    let input = folder.path().join("input");
    fs::write(&input, bytes).unwrap();
    check(&input)
}

/// The corpus that `convert` writes. If it fails, it must leave nothing beside `input`.
fn converted(input: &Path, convert: impl Fn(&Path) -> anyhow::Result<()>) -> Option<Corpus> {
    let out = input.with_file_name("out");
    let corpus = convert(&out).ok().map(|()| Corpus::open(&out).unwrap());
    let files = fs::read_dir(input.parent().unwrap()).unwrap().count();
    assert_eq!(files, 1 + usize::from(corpus.is_some()));
    corpus
}
