//! The paper's seven corpora. orch distributes none of them.

use super::LabelRange;
use crate::spelling::same_name;

/// Where a corpus's judgments come from. A judgment is a label for one modality of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JudgmentSource {
    /// The corpus has human labels of each modality alone.
    Human,
    /// Experts predict them: one small network is trained for each modality.
    Experts,
}

/// A corpus that a recipe can select by name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KnownCorpus {
    /// The value of `dataset`.
    pub name: &'static str,
    /// The name as the paper spells it.
    pub title: &'static str,
    /// The ends of the label scale.
    pub label_range: LabelRange,
    /// The size of the training split, where the paper states it.
    pub train_samples: Option<usize>,
    pub judges: JudgmentSource,
    /// The pickle's path under `raw/` in the authors' layout.
    pub raw_file: &'static str,
    /// The pickle's possible paths in MMSA's download.
    pub downloaded_files: &'static [&'static str],
    /// The pickle's SHA-256 sum, if MMSA's README gives one.
    pub sha256: Option<&'static str>,
    /// Where to get the corpus, as a phrase that can follow "get it from".
    pub source: &'static str,
}

const MMSA: &str = "the MMSA toolkit, whose README has the links (https://github.com/thuiar/MMSA)";
const EXTRACTED: &str = "the corpus's owners, and extract its features as the authors do (https://github.com/peacelwh/CoVeR)";

/// Every corpus that has a name, in the paper's order.
pub const CORPORA: [KnownCorpus; 7] = [
    KnownCorpus {
        name: "mosi",
        title: "CMU-MOSI",
        label_range: LabelRange::symmetric(3.0),
        train_samples: Some(1284),
        judges: JudgmentSource::Experts,
        raw_file: "MOSI/aligned_50.pkl",
        downloaded_files: &["MOSI/Processed/aligned_50.pkl"],
        sha256: Some("d3994fd25681f9c7ad6e9c6596a6fe9b4beb85ff7d478ba978b124139002e5f9"),
        source: MMSA,
    },
    KnownCorpus {
        name: "mosei",
        title: "CMU-MOSEI",
        label_range: LabelRange::symmetric(3.0),
        train_samples: Some(16326),
        judges: JudgmentSource::Experts,
        raw_file: "MOSEI/aligned_50.pkl",
        downloaded_files: &["MOSEI/Processed/aligned_50.pkl"],
        sha256: Some("45eccfb748a87c80ecab9bfac29582e7b1466bf6605ff29d3b338a75120bf791"),
        source: MMSA,
    },
    KnownCorpus {
        name: "sims",
        title: "CH-SIMS",
        label_range: LabelRange::symmetric(1.0),
        train_samples: Some(1368),
        judges: JudgmentSource::Human,
        raw_file: "SIMS/unaligned_39.pkl",
        downloaded_files: &["SIMS/Processed/unaligned_39.pkl"],
        sha256: Some("c9e20c13ec0454d98bb9c1e520e490c75146bfa2dfeeea78d84de047dbdd442f"),
        source: MMSA,
    },
    KnownCorpus {
        name: "simsv2",
        title: "CH-SIMSv2",
        label_range: LabelRange::symmetric(1.0),
        train_samples: Some(2722),
        judges: JudgmentSource::Human,
        raw_file: "SIMSv2/sims_unaligned.pkl",
        downloaded_files: &[
            "CH-SIMS v2(s)/Processed/unaligned.pkl",
            "SIMSv2/Processed/sims_unaligned.pkl",
        ],
        sha256: None,
        source: MMSA,
    },
    KnownCorpus {
        name: "iemocap",
        title: "IEMOCAP",
        label_range: LabelRange::symmetric(2.0),
        train_samples: Some(6740),
        judges: JudgmentSource::Experts,
        raw_file: "IEMOCAP/iemocap_50.pkl",
        downloaded_files: &[],
        sha256: None,
        source: EXTRACTED,
    },
    KnownCorpus {
        name: "meld",
        title: "MELD",
        label_range: LabelRange::symmetric(1.0),
        train_samples: None,
        judges: JudgmentSource::Experts,
        raw_file: "MELD/meld_50.pkl",
        downloaded_files: &[],
        sha256: None,
        source: EXTRACTED,
    },
    KnownCorpus {
        name: "mustardpp",
        title: "MUStARD++",
        label_range: LabelRange::symmetric(1.0),
        train_samples: None,
        judges: JudgmentSource::Experts,
        raw_file: "MUSTARDPP/mustardpp_50.pkl",
        downloaded_files: &[],
        sha256: None,
        source: EXTRACTED,
    },
];

/// The corpus with exactly this name.
pub fn find(name: &str) -> Option<&'static KnownCorpus> {
    CORPORA.iter().find(|known| known.name == name)
}

/// The corpus with this name or title, in any case and with any punctuation.
pub fn find_by_spelling(written: &str) -> Option<&'static KnownCorpus> {
    let is_named =
        |known: &&KnownCorpus| same_name(known.name, written) || same_name(known.title, written);
    CORPORA.iter().find(is_named)
}
