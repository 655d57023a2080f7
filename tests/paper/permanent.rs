//! Permanent missingness: nothing that is hidden reaches a result.

use std::path::Path;

use cover_protocol::corpus::{Corpus, Samples, SplitName, hide, write};
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::{HideSettings, Missing};
use cover_protocol::{annotations, masks};

use crate::support::{mean, python_json, stored, with_corpora};

const INCOMPLETE: HideSettings = HideSettings {
    missing: Missing::PermanentIncomplete,
    mask_seed: 3,
};

/// `corpus`, with other features and unimodal labels wherever `masked` hides them.
fn spoil(corpus: &Corpus, masked: &Corpus, out: &Path) {
    let hidden = |name: SplitName, modality, index: usize| {
        let keys = masked.split(name).unwrap().masks();
        keys.is_some_and(|keys| !keys[index].has(modality))
    };
    let samples = corpus.required().iter().map(|split| {
        let mut unimodal = split.unimodal_labels().unwrap().clone();
        for (modality, labels) in Modality::ALL.into_iter().zip(&mut unimodal) {
            let spoilt = (0..split.len()).filter(|&index| hidden(split.name(), modality, index));
            for index in spoilt {
                labels[index] *= -0.5;
            }
        }
        let ids = split.ids().to_vec();
        let labels = split.labels().to_vec();
        (
            split.name(),
            Samples {
                ids,
                labels,
                unimodal: Some(unimodal),
                masks: None,
            },
        )
    });
    write(out, corpus.description(), &samples.collect(), |writer| {
        for (split, modality) in corpus
            .required()
            .iter()
            .flat_map(|split| Modality::ALL.map(|modality| (split, modality)))
        {
            for index in 0..split.len() {
                let source = if hidden(split.name(), modality, index) {
                    0
                } else {
                    index
                };
                writer.write(
                    split.name(),
                    modality,
                    index,
                    split.sample(modality, source),
                )?;
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_corpus_that_methods_get_holds_nothing_of_what_is_hidden() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let open = |name: &str| Corpus::open(&path(name)).unwrap();
    cover_protocol::demo::write(3, &path("whole")).unwrap();
    hide(&open("whole"), INCOMPLETE, &path("masked")).unwrap();
    let whole = open("whole");
    let masked = open("masked");
    for split in [masked.train(), masked.valid()] {
        assert_eq!(
            split.masks().unwrap(),
            masks::permanent(split.len(), split.name(), 3, true)
        );
        assert!(!split.masks().unwrap().contains(&ModalityMask::TAV));
    }
    assert_eq!(masked.test().masks(), None);
    for (own, complete) in masked.required().iter().zip(whole.required()) {
        for modality in Modality::ALL {
            let same =
                |&index: &usize| own.sample(modality, index) == complete.sample(modality, index);
            assert_eq!(
                Vec::from_iter((0..own.len()).filter(same)),
                own.indices_with(modality)
            );
        }
    }
    spoil(&whole, &masked, &path("spoilt"));
    hide(&open("spoilt"), INCOMPLETE, &path("masked again")).unwrap();
    let bytes = |name| std::fs::read(path(name)).unwrap();
    assert!(bytes("whole") != bytes("spoilt") && bytes("masked") == bytes("masked again"));
}

const RECIPE: &str = r#"
params = { dataset = "mosi", missing = "permanent", backbone = "demo", epochs = 1, batch = 8, frames = 8, expert_epochs = 1, expert_seeds = 1 }
variant = [{ label = "CoVeR", method = "cover" }, { label = "MMIN", method = "mmin", hidden_features = "targets" }]
"#;

#[test]
fn experts_judge_only_what_they_see_and_supplied_annotations_only_score() {
    let project = with_corpora(RECIPE);
    let cells = project.json("sweep r.toml");
    assert_eq!(cells[1]["params"]["hidden_features"], "never");
    assert_eq!(mean(&cells, "CoVeR", "n_conflict"), 18.0);

    let corpora = stored(&project, "corpus.safetensors").into_iter();
    let corpus = corpora
        .map(|path| Corpus::open(&path).unwrap())
        .find(|corpus| corpus.train().masks().is_some())
        .unwrap();
    let folders = stored(&project, "mosi_train.jsonl")
        .into_iter()
        .map(|path| path.parent().unwrap().to_owned());
    let folders = folders.filter(|folder| !folder.join("mosi_test.jsonl").exists());
    let [folder] = Vec::from_iter(folders).try_into().unwrap();
    let judgments = annotations::judgments(&folder, &corpus, corpus.train()).unwrap();
    for (modality, judged) in Modality::ALL.into_iter().zip(judgments) {
        let given = (0..judged.len()).filter(|&sample| judged[sample] != 0.0);
        assert_eq!(Vec::from_iter(given), corpus.train().indices_with(modality));
    }

    // Each validation sample is scored under its own pattern, in training and in the table.
    let scores = stored(&project, "history.json").into_iter().map(|path| {
        let history = python_json(&path);
        let valid = history.as_array().unwrap().last().unwrap()["valid"]
            .as_object()
            .unwrap();
        assert_eq!(Vec::from_iter(valid.keys()), ["Avg"]);
        valid["Avg"]["Corr"].as_f64().unwrap()
    });
    let scores: Vec<_> = scores.collect();
    for label in ["CoVeR", "MMIN"] {
        assert!(
            scores.contains(&mean(&cells, label, "valid.Corr")),
            "{label}"
        );
    }
}
