//! The benchmark's scores, pooled over files and seeds.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::{Answer, Category, Item};
use crate::metrics::{mean, wilson};

/// The order of `by_source`. Any other corpus comes after these.
const SOURCES: [&str; 7] = [
    "mosi",
    "mosei",
    "sims",
    "simsv2",
    "mustardpp",
    "meld",
    "iemocap",
];

/// The predicted polarities of one model, view and seed, by the item's uid.
type AnswersByUid<'a> = HashMap<&'a str, Option<i8>>;
type AnswersBySeed<'a> = BTreeMap<i64, AnswersByUid<'a>>;

/// Scores the answers of any number of models.
pub struct Scores<'a> {
    items: &'a [Item],
    /// The answers by model and view.
    answers: BTreeMap<(&'a str, &'a str), AnswersBySeed<'a>>,
    /// The number of answers that were dropped because no item has their uid.
    pub unknown: usize,
    /// The number of answers that a later one with the same model, view, seed and uid replaced.
    pub replaced: usize,
}

fn has_answer(by_uid: &AnswersByUid, item: &Item, polarity: i8) -> bool {
    polarity != 0 && by_uid.get(&*item.uid) == Some(&Some(polarity))
}

fn is_right(by_uid: &AnswersByUid, item: &Item) -> bool {
    has_answer(by_uid, item, item.label_polarity)
}

/// Each seed's percentage of `items` that pass `test`.
fn percentages(
    seeds: &AnswersBySeed,
    items: &[&Item],
    test: fn(&AnswersByUid, &Item) -> bool,
) -> Vec<f64> {
    let percentage = |by_uid| {
        100.0 * items.iter().filter(|item| test(by_uid, item)).count() as f64 / items.len() as f64
    };
    seeds.values().map(percentage).collect()
}

/// The mean and the population standard deviation.
fn mean_and_std(values: &[f64]) -> (f64, f64) {
    let centre = mean(values.iter().copied());
    let variance = mean(values.iter().map(|value| (value - centre).powi(2)));
    (centre, variance.sqrt())
}

impl<'a> Scores<'a> {
    /// Groups the answers by model, view and seed. A later answer replaces an earlier one.
    pub fn new(items: &'a [Item], answers: &'a [Answer]) -> Self {
        let known: HashSet<_> = items.iter().map(|item| &item.uid).collect();
        let mut scores = Self {
            items,
            answers: BTreeMap::new(),
            unknown: 0,
            replaced: 0,
        };
        for answer in answers {
            if known.contains(&answer.uid) {
                let seeds = scores
                    .answers
                    .entry((&answer.model, &answer.view))
                    .or_default();
                let by_uid = seeds.entry(answer.seed.unwrap_or(0)).or_default();
                if by_uid.insert(&answer.uid, answer.polarity).is_some() {
                    scores.replaced += 1;
                }
            } else {
                scores.unknown += 1;
            }
        }
        scores
    }

    /// The authors' result file: an entry in percent for each `<model>|<view>`.
    pub fn results(&self) -> Map<String, Value> {
        let mut results = Map::new();
        for ((model, view), seeds) in &self.answers {
            let answered = seeds.values().map(AnswersByUid::len).min().unwrap_or(0);
            let entry = json!({
                "seeds": seeds.keys().collect::<Vec<_>>(),
                "LS": self.category(seeds, Category::Language),
                "NS": self.category(seeds, Category::NonVerbal),
                "missing": self.items.len() - answered,
            });
            results.insert(format!("{model}|{view}"), entry);
        }
        for ((model, view), full) in &self.answers {
            if let (&"full", Some(non_verbal)) = (view, self.answers.get(&(model, "nonverbal"))) {
                let entry = self.text_override(full, non_verbal);
                results.insert(format!("{model}|text_override"), entry);
            }
        }
        results
    }

    /// One model's and view's entry for a category.
    fn category(&self, seeds: &AnswersBySeed, category: Category) -> Value {
        let items: Vec<_> = category.items_in(self.items).collect();
        let (acc, std) = mean_and_std(&percentages(seeds, &items, is_right));
        let misled = percentages(seeds, &items, |by_uid, item| {
            (item.distractor_polarity).is_some_and(|polarity| has_answer(by_uid, item, polarity))
        });
        let mut entry = json!({"n": items.len(), "acc": acc, "std": std, "ShortErr": mean(misled)});
        if category == Category::Language {
            let right = |by_uid| items.iter().filter(|item| is_right(by_uid, item)).count() as f64;
            let hits = mean(seeds.values().map(right)).round_ties_even();
            entry["ci95"] = json!(wilson(hits as usize, items.len()));
            entry["by_source"] = by_source(seeds, items);
        }
        entry
    }

    /// How often adding the text turns a correct non-verbal answer into a wrong one, on LS items.
    fn text_override(&self, full: &AnswersBySeed, non_verbal: &AnswersBySeed) -> Value {
        let rate = |(seed, by_uid): (&i64, &AnswersByUid)| {
            let solved = |item: &&Item| {
                non_verbal
                    .get(seed)
                    .is_some_and(|other| is_right(other, item))
            };
            let solved = Category::Language.items_in(self.items).filter(solved);
            let lost = solved
                .clone()
                .filter(|item| !is_right(by_uid, item))
                .count();
            100.0 * lost as f64 / solved.count().max(1) as f64
        };
        let (rate, std) = mean_and_std(&full.iter().map(rate).collect::<Vec<_>>());
        json!({"rate": rate, "std": std, "seeds": full.len()})
    }
}

/// The mean accuracy on the items of each source corpus.
fn by_source(seeds: &AnswersBySeed, mut items: Vec<&Item>) -> Value {
    let rank = |item: &Item| SOURCES.iter().position(|&source| source == item.source);
    items.sort_by_key(|&item| (rank(item).unwrap_or(SOURCES.len()), &item.source));
    let accuracy = |group: &[&Item]| {
        (
            group[0].source.clone(),
            mean(percentages(seeds, group, is_right)),
        )
    };
    items
        .chunk_by(|a, b| a.source == b.source)
        .map(accuracy)
        .collect()
}
