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

/// One seed's polarities by uid.
type Sheet<'a> = HashMap<&'a str, Option<i8>>;
type Seeds<'a> = BTreeMap<i64, Sheet<'a>>;

/// Any number of models' answers to the benchmark.
pub struct Scores<'a> {
    items: &'a [Item],
    /// By model and view.
    sheets: BTreeMap<(&'a str, &'a str), Seeds<'a>>,
    /// The answers that were dropped, because no item has their uid.
    pub unknown: usize,
    /// The answers that were dropped for a later one with the same model, view, seed and uid.
    pub replaced: usize,
}

fn gives(sheet: &Sheet, item: &Item, polarity: i8) -> bool {
    polarity != 0 && sheet.get(&*item.uid) == Some(&Some(polarity))
}

fn is_right(sheet: &Sheet, item: &Item) -> bool {
    gives(sheet, item, item.label_polarity)
}

/// Each seed's percentage of `items` that pass `test`.
fn percentages(seeds: &Seeds, items: &[&Item], test: fn(&Sheet, &Item) -> bool) -> Vec<f64> {
    let percentage = |sheet| {
        100.0 * items.iter().filter(|item| test(sheet, item)).count() as f64 / items.len() as f64
    };
    seeds.values().map(percentage).collect()
}

/// The mean and the population deviation.
fn spread(values: &[f64]) -> (f64, f64) {
    let centre = mean(values.iter().copied());
    let variance = mean(values.iter().map(|value| (value - centre).powi(2)));
    (centre, variance.sqrt())
}

impl<'a> Scores<'a> {
    /// A later answer replaces an earlier one.
    pub fn new(items: &'a [Item], answers: &'a [Answer]) -> Self {
        let known: HashSet<_> = items.iter().map(|item| &item.uid).collect();
        let mut scores = Self {
            items,
            sheets: BTreeMap::new(),
            unknown: 0,
            replaced: 0,
        };
        for answer in answers {
            if known.contains(&answer.uid) {
                let seeds = scores
                    .sheets
                    .entry((&answer.model, &answer.view))
                    .or_default();
                let sheet = seeds.entry(answer.seed.unwrap_or(0)).or_default();
                if sheet.insert(&answer.uid, answer.polarity).is_some() {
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
        for ((model, view), seeds) in &self.sheets {
            let answered = seeds.values().map(Sheet::len).min().unwrap_or(0);
            let entry = json!({
                "seeds": seeds.keys().collect::<Vec<_>>(),
                "LS": self.category(seeds, Category::Language),
                "NS": self.category(seeds, Category::NonVerbal),
                "missing": self.items.len() - answered,
            });
            results.insert(format!("{model}|{view}"), entry);
        }
        for ((model, view), full) in &self.sheets {
            if let (&"full", Some(non_verbal)) = (view, self.sheets.get(&(model, "nonverbal"))) {
                let entry = self.text_override(full, non_verbal);
                results.insert(format!("{model}|text_override"), entry);
            }
        }
        results
    }

    fn category(&self, seeds: &Seeds, category: Category) -> Value {
        let items: Vec<_> = category.of(self.items).collect();
        let (acc, std) = spread(&percentages(seeds, &items, is_right));
        let misled = percentages(seeds, &items, |sheet, item| {
            (item.distractor_polarity).is_some_and(|polarity| gives(sheet, item, polarity))
        });
        let mut entry = json!({"n": items.len(), "acc": acc, "std": std, "ShortErr": mean(misled)});
        if category == Category::Language {
            let right = |sheet| items.iter().filter(|item| is_right(sheet, item)).count() as f64;
            let hits = mean(seeds.values().map(right)).round_ties_even();
            entry["ci95"] = json!(wilson(hits as usize, items.len()));
            entry["by_source"] = by_source(seeds, items);
        }
        entry
    }

    /// How often the words turn an answer wrong that is right without them.
    fn text_override(&self, full: &Seeds, non_verbal: &Seeds) -> Value {
        let rate = |(seed, sheet): (&i64, &Sheet)| {
            let solved = |item: &&Item| non_verbal.get(seed).is_some_and(|own| is_right(own, item));
            let solved = Category::Language.of(self.items).filter(solved);
            let lost = solved.clone().filter(|item| !is_right(sheet, item)).count();
            100.0 * lost as f64 / solved.count().max(1) as f64
        };
        let (rate, std) = spread(&full.iter().map(rate).collect::<Vec<_>>());
        json!({"rate": rate, "std": std, "seeds": full.len()})
    }
}

fn by_source(seeds: &Seeds, mut items: Vec<&Item>) -> Value {
    let rank = |item: &Item| SOURCES.iter().position(|&source| source == item.source);
    items.sort_by_key(|&item| (rank(item).unwrap_or(SOURCES.len()), &item.source));
    let accuracy = |own: &[&Item]| {
        (
            own[0].source.clone(),
            mean(percentages(seeds, own, is_right)),
        )
    };
    items
        .chunk_by(|a, b| a.source == b.source)
        .map(accuracy)
        .collect()
}
