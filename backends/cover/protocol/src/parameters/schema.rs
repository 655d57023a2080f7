//! The paper's parameters and metrics as JSON Schemas, for editors.

use serde_json::{Value, json};
use sweeps::WorkloadSchema;

use super::types::{ParamType, method_names};
use super::{PARAMETERS, Parameter};
use crate::corpus::known::CORPORA;
use crate::evaluate::{VALIDATION_SCORE, metric_names};
use crate::settings::DEMO;

/// Matches a number in quotes. The schema cannot check its range; the planner does.
const QUOTED_NUMBER: &str = r"^\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*$";

/// The JSON Schemas of the paper's parameters and metric names.
pub fn workload_schema() -> WorkloadSchema {
    let entry = |parameter: &Parameter| {
        let mut schema = type_schema(parameter.param_type);
        schema["description"] = format!("Read by {}", parameter.describe_readers()).into();
        (parameter.name.to_string(), schema)
    };
    WorkloadSchema {
        parameters: PARAMETERS.iter().map(entry).collect(),
        metric: json!({"enum": metric_names()}),
        selection: json!({"enum": [VALIDATION_SCORE]}),
    }
}

/// The JSON Schema of a parameter's value. A number or a boolean may be written as a string.
fn type_schema(param_type: ParamType) -> Value {
    let number = |json_type: &str, mut bounds: Value| {
        bounds["type"] = json!([json_type, "string"]);
        bounds["pattern"] = QUOTED_NUMBER.into();
        bounds
    };
    match param_type {
        ParamType::Bool => json!({"anyOf": [{"type": "boolean"}, spellings(&["true", "false"])]}),
        ParamType::Int(min, max) => number("integer", json!({"minimum": min, "maximum": max})),
        ParamType::Positive => number("number", json!({"exclusiveMinimum": 0})),
        ParamType::NonNegative => number("number", json!({"minimum": 0})),
        ParamType::Fraction => number("number", json!({"minimum": 0, "maximum": 1})),
        ParamType::BelowOne => number("number", json!({"minimum": 0, "exclusiveMaximum": 1})),
        ParamType::Choice(names) => choice(names),
        ParamType::MethodName => choice(&method_names()),
        ParamType::Dataset => {
            let names = Vec::from_iter(CORPORA.iter().map(|known| known.name).chain([DEMO]));
            let titles = spellings(&CORPORA.map(|known| known.title));
            json!({"anyOf": [choice(&names), titles, {"type": "string", "pattern": "[/.]"}]})
        }
        ParamType::Backbone => json!({"type": "string", "minLength": 1}),
        ParamType::SymmetricRange => {
            let end = number("number", json!({}));
            json!({"type": "array", "items": end, "minItems": 2, "maxItems": 2})
        }
        ParamType::FileOrBool => json!({"type": ["boolean", "string"]}),
    }
}

/// The schema of a choice: an editor completes `names`, and accepts their other spellings.
fn choice(names: &[&str]) -> Value {
    json!({"anyOf": [{"enum": names}, spellings(names)]})
}

/// A schema that matches `names` in any case and with any punctuation.
fn spellings(names: &[&str]) -> Value {
    const GAP: &str = "[^A-Za-z0-9]*";
    let letter = |c: char| format!("[{}{}]{GAP}", c.to_lowercase(), c.to_uppercase());
    let word =
        |name: &&str| String::from_iter(name.chars().filter(|c| c.is_alphanumeric()).map(letter));
    let words = Vec::from_iter(names.iter().map(word)).join("|");
    json!({"type": "string", "pattern": format!("^{GAP}({words})$")})
}
