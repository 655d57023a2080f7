//! The paper's parameters and metrics as JSON Schemas, for editors.

use serde_json::{Value, json};
use sweeps::WorkloadSchema;

use super::kinds::{self, Kind};
use super::parameters::{PARAMETERS, Parameter};
use crate::corpus::known::CORPORA;
use crate::evaluate::{VALIDATION_SCORE, metric_names};
use crate::settings::DEMO;

/// A number in quotes, whose range only the planner checks.
const QUOTED: &str = r"^\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*$";

/// What recipes can say of the paper.
pub fn vocabulary() -> WorkloadSchema {
    let entry = |parameter: &Parameter| {
        let mut schema = of_kind(parameter.kind);
        schema["description"] = format!("Read by {}", parameter.describe_readers()).into();
        (parameter.name.to_owned(), schema)
    };
    WorkloadSchema {
        parameters: PARAMETERS.iter().map(entry).collect(),
        metric: json!({"enum": metric_names()}),
        selection: json!({"enum": [VALIDATION_SCORE]}),
    }
}

fn of_kind(kind: Kind) -> Value {
    let number = |kind: &str, mut bounds: Value| {
        bounds["type"] = json!([kind, "string"]);
        bounds["pattern"] = QUOTED.into();
        bounds
    };
    match kind {
        Kind::Flag => json!({"anyOf": [{"type": "boolean"}, spellings(&["true", "false"])]}),
        Kind::Whole(least, most) => number("integer", json!({"minimum": least, "maximum": most})),
        Kind::Positive => number("number", json!({"exclusiveMinimum": 0})),
        Kind::NonNegative => number("number", json!({"minimum": 0})),
        Kind::Share => number("number", json!({"minimum": 0, "maximum": 1})),
        Kind::Rate => number("number", json!({"minimum": 0, "exclusiveMaximum": 1})),
        Kind::Choice(names) => choice(names),
        Kind::Method => choice(&kinds::methods()),
        Kind::Dataset => {
            let names = Vec::from_iter(CORPORA.iter().map(|known| known.name).chain([DEMO]));
            let titles = spellings(&CORPORA.map(|known| known.title));
            json!({"anyOf": [choice(&names), titles, {"type": "string", "pattern": "[/.]"}]})
        }
        Kind::Backbone => json!({"type": "string", "minLength": 1}),
        Kind::LabelRange => {
            let end = number("number", json!({}));
            json!({"type": "array", "items": end, "minItems": 2, "maxItems": 2})
        }
        Kind::Items => json!({"type": ["boolean", "string"]}),
    }
}

/// An editor offers the names, and accepts their other spellings.
fn choice(names: &[&str]) -> Value {
    json!({"anyOf": [{"enum": names}, spellings(names)]})
}

/// The names in any case, and with any punctuation.
fn spellings(names: &[&str]) -> Value {
    const GAP: &str = "[^A-Za-z0-9]*";
    let letter = |c: char| format!("[{}{}]{GAP}", c.to_lowercase(), c.to_uppercase());
    let word =
        |name: &&str| String::from_iter(name.chars().filter(|c| c.is_alphanumeric()).map(letter));
    let words = Vec::from_iter(names.iter().map(word)).join("|");
    json!({"type": "string", "pattern": format!("^{GAP}({words})$")})
}
