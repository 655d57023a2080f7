//! The names of run folders.

use std::collections::HashMap;

use sweeps::Params;

/// The authors' tools average the folders of one name, so each setting gets its own.
#[derive(Default)]
pub struct Names {
    /// By corpus and usual name, each setting's place among those that have asked for it.
    places: HashMap<(String, String), HashMap<String, usize>>,
}

impl Names {
    /// The name of a run with these parameters. `setting` tells trainings apart, but for the seed.
    pub fn of(&mut self, corpus: &str, params: &Params, setting: String) -> String {
        let usual = usual_name(params);
        let places = self
            .places
            .entry((corpus.into(), usual.clone()))
            .or_default();
        let next = places.len();
        numbered(&usual, *places.entry(setting).or_insert(next))
    }
}

/// The name that the authors give a run with these parameters.
fn usual_name(params: &Params) -> String {
    let text = |key: &str| params.get(key).map(ToString::to_string).unwrap_or_default();
    let (method, missing) = (text("method"), text("missing"));
    let parts = [
        (true, &*method),
        (
            text("preset") == "default" && method != "learned_gate",
            "default",
        ),
        (text("gate") == "false", "nogate"),
        (!["", "1"].contains(&&*text("conflict_weight")), "reweight"),
        (missing != "dynamic", &*missing),
    ];
    let wanted = parts
        .into_iter()
        .filter_map(|(wanted, part)| wanted.then_some(part));
    Vec::from_iter(wanted).join("_")
}

/// The first has the name itself, and the second gets `_2`.
pub fn numbered(name: &str, place: usize) -> String {
    match place {
        0 => name.into(),
        _ => format!("{name}_{}", place + 1),
    }
}
