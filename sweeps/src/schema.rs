//! The keys of a recipe's tables, declared once for the reader and for editors' JSON Schema.

use serde_json::{Map, Value as Json, json};

use crate::BuiltInRecipes;
use Shape::*;

/// A key of a table: its name, what it holds, and what an editor says of it.
pub(crate) struct Field(pub &'static str, Shape, &'static str);

enum Shape {
    Text,
    Flag,
    Count,
    /// Text that matches this expression.
    Matching(&'static str),
    /// A list of these, or a single one.
    Many(&'static Shape),
    /// A table of these keys, of which it must have the second.
    Table(&'static [Field], &'static [&'static str]),
    /// One of the definitions that depend on the workload.
    Defined(&'static str),
    /// One of the user's settings, which the caller describes.
    Setting,
}

const WITH_UNIT: Shape = Matching("[0-9].*[A-Za-zµ]");
const LIMITS: Field = Field("resources", Table(RESOURCES, &[]), "What a job may use");

#[rustfmt::skip]
pub(crate) const RECIPE: &[Field] = &[
    Field("extends", Text, "The recipe that this one changes: a path from this file, or a name"),
    Field("unset", Many(&Text), "What not to inherit, such as `select` or `matrix.tau`"),
    Field("keep_variants", Flag, "Add to the parent's variants and rounds, not replace them"),
    Field("params", Defined("params"), "Parameters of every run"),
    Field("matrix", Defined("matrix"), "Lists of values, whose product gives the runs"),
    Field("variant", Many(&Defined("variant")), "A labelled row, crossed with the matrix"),
    Field("when", Many(&Table(RULE, &["match"])), "An exception for the runs that match"),
    Field("select", Many(&Table(ROUND, &["search", "metric"])), "A round of a search"),
    Field("report", Table(REPORT, &[]), "What the table shows"),
    Field("command", Table(COMMAND, &[]), "Your own program, in place of the built-in methods"),
    LIMITS,
    Field("data", Setting, "The files of corpora that are not in the data folder"),
    Field("slurm", Setting, "How jobs are submitted to Slurm"),
    Field("wandb", Setting, "Where runs go in Weights & Biases"),
    Field("devices", Setting, "The GPUs to use, or `cpu`"),
    Field("include", Many(&Text), "Recipes to run as one sweep"),
];

/// Any other key of a variant is a parameter.
#[rustfmt::skip]
pub(crate) const VARIANT: &[Field] = &[
    Field("label", Text, "The row's name"),
    Field("matrix", Defined("matrix"), "Axes of this row alone"),
    LIMITS,
];

#[rustfmt::skip]
pub(crate) const RULE: &[Field] = &[
    Field("match", Defined("match"), "Values that a run must have; a list means any of these"),
    Field("set", Defined("set"), "The values that those runs get"),
    Field("skip", Flag, "Leave those runs out"),
    LIMITS,
];

#[rustfmt::skip]
pub(crate) const ROUND: &[Field] = &[
    Field("search", Defined("matrix"), "Lists of values, whose product gives the candidates"),
    Field("seeds", Many(&Count), "The score is the mean over these; by default the matrix's"),
    Field("metric", Defined("selection"), "What the candidates are compared by"),
    Field("minimize", Flag, "Whether the lowest score wins; by default the metric's name says"),
];

#[rustfmt::skip]
pub(crate) const REPORT: &[Field] = &[
    Field("columns", Many(&Defined("key")), "Parameters whose values become groups of columns"),
    Field("metrics", Many(&Defined("metric")), "The metrics to show"),
];

#[rustfmt::skip]
pub(crate) const COMMAND: &[Field] = &[
    Field("run", Many(&Text), "The program and each argument; `{{key}}` is a parameter's value"),
    Field("inputs", Many(&Text), "The files, folders and patterns that results depend on"),
    Field("scored", Flag, "Score its predictions like those of the built-in methods"),
    Field("resumable", Flag, "The program continues from what it left in ORCH_OUT"),
];

#[rustfmt::skip]
pub(crate) const RESOURCES: &[Field] = &[
    Field("gpus", Count, "Cards for each job"),
    Field("gpu_memory", WITH_UNIT, "On each card, such as \"8GiB\"; lets jobs share one"),
    Field("cpus", Count, "CPU cores for each job"),
    Field("memory", WITH_UNIT, "Host memory for each job, such as \"32GiB\""),
    Field("retries", Count, "Attempts after the first"),
    Field("timeout", WITH_UNIT, "Of one attempt, such as \"90m\" or \"6h\""),
];

/// The names of these keys.
pub(crate) fn names(fields: &[Field]) -> Vec<&'static str> {
    fields.iter().map(|field| field.0).collect()
}

/// What a workload lets recipes say, as JSON Schemas.
#[derive(Debug)]
pub struct WorkloadSchema {
    /// One value of each parameter.
    pub parameters: Map<String, Json>,
    /// A metric's name.
    pub metric: Json,
    /// That of a metric by which a search may choose.
    pub selection: Json,
}

/// The JSON Schema (draft 7) of recipes. `settings` has those of `data`, `slurm`, `wandb` and
/// `devices` under their names.
///
/// A user's program takes any key, so parameters are checked only in a file that can be seen to
/// have no program: one without a `command`, which extends nothing but the library's recipes.
pub fn json_schema(vocabulary: &WorkloadSchema, settings: &Json, library: BuiltInRecipes) -> Json {
    let plain = library
        .0
        .iter()
        .filter(|(_, text)| !text.contains("command"));
    let plain = plain.filter_map(|(file, _)| Some([*file, file.strip_suffix(".toml")?]));
    let no_program = json!({"not": {"required": ["command"]}});
    let [checked, free] = [true, false].map(|strict| Writer {
        vocabulary,
        settings,
        strict,
    });
    let mut schema = free.table(RECIPE, &[]);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "An orch recipe".into();
    schema["definitions"] = Map::from_iter(checked.definitions().chain(free.definitions())).into();
    schema["if"] = json!({"allOf": [no_program], "properties": {
        "extends": {"enum": Vec::from_iter(plain.flatten())},
        "variant": {"if": {"type": "array"}, "then": {"items": no_program}, "else": no_program},
    }});
    schema["then"] = json!({"properties": checked.properties(RECIPE)});
    schema
}

struct Writer<'a> {
    vocabulary: &'a WorkloadSchema,
    settings: &'a Json,
    /// Whether to refuse what the workload lacks. Otherwise its words are only offered.
    strict: bool,
}

impl Writer<'_> {
    fn shape(&self, name: &str, shape: &Shape) -> Json {
        match shape {
            Text => json!({"type": ["string", "number", "boolean"]}),
            Flag => json!({"enum": [true, false, "true", "false"]}),
            Count => json!({"type": ["integer", "string"], "minimum": 0, "pattern": "[0-9]"}),
            Matching(pattern) => json!({"type": "string", "pattern": pattern}),
            Many(item) => many(&self.shape(name, item)),
            Table(fields, required) => self.table(fields, required),
            Defined(name) => self.reference(name),
            Setting => self.settings[name].clone(),
        }
    }

    fn properties(&self, fields: &[Field]) -> Map<String, Json> {
        let property = |Field(name, shape, about): &Field| {
            let schema = json!({"description": about, "allOf": [self.shape(name, shape)]});
            (name.to_string(), schema)
        };
        fields.iter().map(property).collect()
    }

    fn table(&self, fields: &[Field], required: &[&str]) -> Json {
        json!({
            "type": "object",
            "properties": self.properties(fields),
            "required": required,
            "additionalProperties": false,
        })
    }

    fn title(&self, name: &str) -> String {
        format!("{}-{name}", if self.strict { "checked" } else { "free" })
    }

    fn reference(&self, name: &str) -> Json {
        json!({"$ref": format!("#/definitions/{}", self.title(name))})
    }

    fn word(&self, schema: Json) -> Json {
        match self.strict {
            true => schema,
            false => json!({"anyOf": [schema, {}]}),
        }
    }

    /// A table of parameters, with lists of their values if it is one of `axes`.
    fn parameters(&self, axes: bool, others: &[Field]) -> Json {
        let kind = if axes { "values" } else { "value" };
        let property = |key: &String| (key.clone(), self.reference(&format!("{kind}-{key}")));
        let mut properties = Map::from_iter(self.vocabulary.parameters.keys().map(property));
        properties.extend(self.properties(others));
        let mut table = json!({
            "type": "object",
            "properties": properties,
            "additionalProperties": !self.strict,
        });
        if axes {
            table["patternProperties"] = json!({",": {"type": "array"}});
        }
        table
    }

    fn definitions(&self) -> impl Iterator<Item = (String, Json)> {
        const LABELS: Field = Field("label", Many(&Text), "The rows that it applies to");
        let WorkloadSchema {
            parameters,
            metric,
            selection,
        } = self.vocabulary;
        let mut variant = self.parameters(false, VARIANT);
        variant["required"] = json!(["label"]);
        // Unless it is a table, `command` is a parameter like any other.
        variant["properties"]["command"] = json!({
            "description": "This row's own program",
            "properties": self.properties(COMMAND),
            "additionalProperties": false,
        });
        let key = json!({"enum": Vec::from_iter(parameters.keys())});
        let tables = [
            ("params", self.parameters(false, &[])),
            ("matrix", self.parameters(true, &[])),
            ("match", self.parameters(true, &[LABELS])),
            ("set", self.parameters(false, &[LIMITS])),
            ("variant", variant),
            ("key", self.word(key)),
            ("metric", self.word(metric.clone())),
            ("selection", self.word(selection.clone())),
        ];
        let values = |(key, schema): (&String, &Json)| {
            let one = self.word(schema.clone());
            let axis = many(&self.reference(&format!("value-{key}")));
            [("value", one), ("values", axis)].map(|(kind, mut own)| {
                own["description"] = schema["description"].clone();
                (self.title(&format!("{kind}-{key}")), own)
            })
        };
        let tables = tables.map(|(name, schema)| (self.title(name), schema));
        tables.into_iter().chain(parameters.iter().flat_map(values))
    }
}

/// People write a single value for a list of one.
fn many(item: &Json) -> Json {
    // With `anyOf`, a mistake would be blamed on the whole list.
    json!({"items": item, "if": {"type": "array"}, "else": item})
}
