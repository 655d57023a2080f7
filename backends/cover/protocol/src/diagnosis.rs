//! The diagnosis of a trained model: which modality its fused state follows in each layer, and how
//! well its states reveal a conflict between the modalities.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::annotations::{Case, CaseType};
use crate::corpus::LabelRange;
use crate::metrics::{auroc, early_late, four_decimals, fraction, mean, polarity};
use crate::modality::{Modality, ModalityMask};
use formats::files;

/// The name of the file that a diagnosis job writes.
pub const FILE: &str = "diagnosis.json";

const ALL: &str = "all";
const CASE_GROUPS: [(&str, CaseType); 2] = [
    ("consensus", CaseType::Consensus),
    ("conflict", CaseType::Conflict),
];
const SCORES: [&str; 2] = ["state", "prediction"];

/// The measurements of one sample, from its full, text, audio, visual and empty views.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    /// For each layer, the cosine between the full view's state and each single view's, after the
    /// empty view's state is subtracted from both.
    reliance: Vec<[f64; 3]>,
    /// The cosine distance between the full view's and the text view's states in the last layer.
    distance: f64,
    /// The single views' predictions, on the [0,1] scale.
    singles: [f32; 3],
}

impl Probe {
    /// `states` has, for each layer, the mean fusion state of the full, text, audio, visual and
    /// empty views.
    pub fn new<'a>(states: impl IntoIterator<Item = [&'a [f32]; 5]>, singles: [f32; 3]) -> Self {
        let mut probe = Self {
            singles,
            ..Self::default()
        };
        for [full, text, audio, visual, empty] in states {
            let content = |state: &[f32]| -> Vec<f32> {
                state
                    .iter()
                    .zip(empty)
                    .map(|(value, empty)| value - empty)
                    .collect()
            };
            let fused = content(full);
            let reliance_on = |single| cosine(&fused, &content(single));
            probe.reliance.push([text, audio, visual].map(reliance_on));
            probe.distance = 1.0 - cosine(full, text);
        }
        probe
    }
}

/// Cosine similarity, with each norm clamped to at least 1e-8.
fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        let products = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b));
        products.sum()
    };
    let norm = |vector| dot(vector, vector).sqrt().max(1e-8);
    dot(a, b) / (norm(a) * norm(b))
}

/// The content of the authors' `diagnosis_<pattern>.json`. An undefined value is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The pattern that every sample was given.
    pub pattern: String,
    /// The sizes of the groups `consensus`, `conflict` and `all`.
    pub n: BTreeMap<String, usize>,
    /// For each non-empty group and each modality's letter, the mean reliance in each layer,
    /// starting with the embeddings.
    pub reliance: BTreeMap<String, BTreeMap<String, Vec<f64>>>,
    /// The AUROC with which the scores `state` and `prediction` separate conflict from consensus.
    pub auroc: BTreeMap<String, Option<f64>>,
    /// For each group, the fraction of samples whose visual and text predictions have opposite
    /// signs.
    pub disagreement: BTreeMap<String, Option<f64>>,
}

impl Diagnosis {
    /// Aggregates the probes of a split. `probes` and `cases` have one entry for each sample.
    pub fn from_probes(
        pattern: ModalityMask,
        probes: &[Probe],
        cases: &[Case],
        range: LabelRange,
    ) -> Self {
        assert_eq!(probes.len(), cases.len(), "one probe for each case");
        let [consensus, conflict] = CASE_GROUPS.map(|(name, wanted)| {
            let members = probes.iter().zip(cases);
            let members = members.filter(|(_, case)| case.case_type == wanted);
            (name, members.map(|(probe, _)| probe).collect::<Vec<_>>())
        });
        let judgments = |probe: &Probe| probe.singles.map(|unit| range.to_label(unit));
        let opposition = |probe: &Probe| {
            let [text, audio, visual] = judgments(probe);
            let against = |other: f32| -f64::from(other) * f64::from(polarity(text));
            against(audio).max(against(visual))
        };
        let opposed = |probe: &&Probe| {
            let [text, _, visual] = judgments(probe).map(polarity);
            text * visual < 0
        };
        let auroc_of = |score: &dyn Fn(&Probe) -> f64| {
            let typed = consensus.1.iter().chain(&conflict.1);
            let scores: Vec<_> = typed.map(|probe| score(probe)).collect();
            let positive = (0..scores.len()).map(|index| index >= consensus.1.len());
            finite(auroc(&scores, &positive.collect::<Vec<_>>()))
        };
        let areas = [auroc_of(&|probe| probe.distance), auroc_of(&opposition)];
        let groups = [consensus, conflict, (ALL, probes.iter().collect())];
        Self {
            pattern: pattern.name().into(),
            n: (groups.iter())
                .map(|(name, members)| (name.to_string(), members.len()))
                .collect(),
            reliance: (groups.iter().filter(|(_, members)| !members.is_empty()))
                .map(|(name, members)| (name.to_string(), mean_reliance(members)))
                .collect(),
            auroc: SCORES.map(String::from).into_iter().zip(areas).collect(),
            disagreement: (groups[..CASE_GROUPS.len()].iter())
                .map(|(name, members)| {
                    let rate = fraction(members.iter().map(opposed));
                    (name.to_string(), finite(rate))
                })
                .collect(),
        }
    }

    /// Reads the output folder of a diagnosis job.
    pub fn load(folder: &Path) -> Result<Self> {
        files::read_mapped(&folder.join(FILE), |map| Ok(serde_json::from_slice(&map)?))
    }

    /// Writes what [`Self::load`] reads.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(FILE), &serde_json::to_vec(self)?)
    }

    /// The diagnosis as metrics, named as in [`metric_names`]. An undefined value is NaN.
    pub fn metrics(&self) -> Vec<(String, f64)> {
        let value_or_nan = |values: &BTreeMap<_, Option<f64>>, name: &str| {
            values.get(name).copied().flatten().unwrap_or(f64::NAN)
        };
        let mut metrics = Vec::new();
        metrics
            .extend(SCORES.map(|name| (format!("auroc.{name}"), value_or_nan(&self.auroc, name))));
        for (name, _) in CASE_GROUPS {
            metrics.push((
                format!("disagreement.{name}"),
                value_or_nan(&self.disagreement, name),
            ));
        }
        for group in [ALL].into_iter().chain(CASE_GROUPS.map(|(name, _)| name)) {
            let prefix = match group {
                ALL => "reliance".to_owned(),
                _ => format!("reliance.{group}"),
            };
            for letter in Modality::ALL.map(Modality::letter) {
                let curve = self
                    .reliance
                    .get(group)
                    .and_then(|curves| curves.get(letter));
                let means = early_late(curve.map_or(&[], Vec::as_slice));
                let names = ["early", "late"].map(|part| format!("{prefix}.{letter}.{part}"));
                metrics.extend(names.into_iter().zip(means));
            }
        }
        metrics
    }
}

/// The names that [`Diagnosis::metrics`] gives.
pub fn metric_names() -> impl Iterator<Item = String> {
    let empty = Diagnosis::from_probes(ModalityMask::TAV, &[], &[], LabelRange::symmetric(1.0));
    empty.metrics().into_iter().map(|(name, _)| name)
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

/// For each modality's letter, the mean reliance of `members` in each layer.
fn mean_reliance(members: &[&Probe]) -> BTreeMap<String, Vec<f64>> {
    let curve = |modality: Modality| {
        let at = |depth: usize| {
            let values = members
                .iter()
                .map(|probe| probe.reliance[depth][modality.index()]);
            four_decimals(mean(values))
        };
        let depths = 0..members[0].reliance.len();
        (modality.letter().to_owned(), depths.map(at).collect())
    };
    Modality::ALL.map(curve).into()
}
