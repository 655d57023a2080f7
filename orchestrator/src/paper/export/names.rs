//! The names of run folders.

use std::collections::HashMap;

use sweeps::Params;

/// Names the run folders of an export. The authors' tools average all folders that differ only in
/// their seed suffix, so each distinct configuration needs a name of its own.
#[derive(Default)]
pub struct FolderNames {
    /// For each corpus and conventional name, the configurations that have it, each with its index.
    configs: HashMap<(String, String), HashMap<String, usize>>,
}

impl FolderNames {
    /// The folder name, without the seed suffix, of a run with these parameters. `config` is the text
    /// of its `config.json` without the seed.
    pub fn name(&mut self, corpus: &str, params: &Params, config: String) -> String {
        let name = conventional_name(params);
        let configs = self
            .configs
            .entry((corpus.into(), name.clone()))
            .or_default();
        let next = configs.len();
        numbered(&name, *configs.entry(config).or_insert(next))
    }
}

/// The name that the authors give a run with these parameters, such as `cover_default_nogate`.
fn conventional_name(params: &Params) -> String {
    let text = |key: &str| params.get(key).map(ToString::to_string).unwrap_or_default();
    let mut name = text("method");
    if text("preset") == "default" && name != "learned_gate" {
        name += "_default";
    }
    if text("gate") == "false" {
        name += "_nogate";
    }
    if !matches!(text("conflict_weight").as_str(), "" | "1") {
        name += "_reweight";
    }
    if text("missing") != "dynamic" {
        name += &format!("_{}", text("missing"));
    }
    name
}

/// Makes equal names distinct: index 0 keeps `name`, index 1 gives `name_2`, and so on.
pub fn numbered(name: &str, index: usize) -> String {
    match index {
        0 => name.into(),
        _ => format!("{name}_{}", index + 1),
    }
}
