//! The keys of a recipe's tables. The recipe reader and the JSON Schema for editors both use them.

use serde_json::{Map, Value as Json, json};

use crate::BuiltInRecipes;
use Shape::*;

/// A key of a table: its name, its type, and the description that an editor shows.
pub(crate) struct Field(&'static str, Shape, &'static str);

/// The type of a key's value.
enum Shape {
    Text,
    Flag,
    Count,
    /// Text that matches this regular expression.
    Matching(&'static str),
    /// A list of items of this shape, or a single item.
    Many(&'static Shape),
    /// A table's fields, and the keys that are required.
    Table(&'static [Field], &'static [&'static str]),
    /// A reference to one of [`Writer::definitions`], which depend on the workload.
    Defined(&'static str),
    /// A setting, whose schema the caller of [`json_schema`] supplies.
    Setting,
}

const WITH_UNIT: Shape = Matching("[0-9].*[A-Za-zµ]");
const RESOURCES_FIELD: Field = Field("resources", Table(RESOURCES, &[]), "What a job may use");

#[rustfmt::skip]
pub(crate) const RECIPE: &[Field] = &[
    Field("extends", Text, "The recipe that this one changes: a path from this file, or a name"),
    Field("unset", Many(&Text), "What not to inherit, such as `select` or `matrix.lr`"),
    Field("keep_variants", Flag, "Add to the parent's variants and rounds, not replace them"),
    Field("params", Defined("params"), "Parameters of every run"),
    Field("matrix", Defined("matrix"), "Lists of values, whose product gives the runs"),
    Field("variant", Many(&Defined("variant")), "A labelled row, crossed with the matrix"),
    Field("when", Many(&Table(RULE, &["match"])), "An exception for the runs that match"),
    Field("select", Many(&Table(ROUND, &["search", "metric"])), "A round of a search"),
    Field("report", Table(REPORT, &[]), "What the table shows"),
    Field("command", Table(COMMAND, &[]), "Your own program, in place of the built-in methods"),
    RESOURCES_FIELD,
    Field("data", Setting, "Data files that are not in the data folder, by name"),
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
    RESOURCES_FIELD,
];

#[rustfmt::skip]
pub(crate) const RULE: &[Field] = &[
    Field("match", Defined("match"), "Values that a run must have; a list means any of these"),
    Field("set", Defined("set"), "The values that those runs get"),
    Field("skip", Flag, "Leave those runs out"),
    RESOURCES_FIELD,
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
    Field("gpus", Count, "GPUs for each job"),
    Field("gpu_memory", WITH_UNIT, "Memory on each GPU, such as \"8GiB\"; lets jobs share a GPU"),
    Field("cpus", Count, "CPU cores for each job"),
    Field("memory", WITH_UNIT, "Host memory for each job, such as \"32GiB\""),
    Field("retries", Count, "Attempts after the first"),
    Field("timeout", WITH_UNIT, "Time limit of one attempt, such as \"90m\" or \"6h\""),
];

/// The keys that a `command` table may have.
pub fn command_keys() -> Vec<&'static str> {
    keys(COMMAND)
}

/// The names of these fields.
pub(crate) fn keys(fields: &[Field]) -> Vec<&'static str> {
    fields.iter().map(|field| field.0).collect()
}

/// JSON Schemas for a workload's parameters and metrics.
#[derive(Debug)]
pub struct WorkloadSchema {
    /// The schema of one value of each parameter, by name.
    pub parameters: Map<String, Json>,
    /// The schema of a metric's name.
    pub metric: Json,
    /// The schema of the name of a metric by which a search may choose.
    pub selection: Json,
}

/// The JSON Schema (draft 7) of recipes. `settings` has the schemas of `data`, `slurm`, `wandb` and
/// `devices` under their names.
///
/// A user's program takes any key, so parameters are checked only in a file that can be seen to
/// have no program: one without a `command`, which extends nothing but built-in recipes.
pub fn json_schema(workload: &WorkloadSchema, settings: &Json, built_in: BuiltInRecipes) -> Json {
    let without_command = built_in
        .0
        .iter()
        .filter(|(_, text)| !text.contains("command"));
    let without_command =
        without_command.filter_map(|(file, _)| Some([*file, file.strip_suffix(".toml")?]));
    let no_program = json!({"not": {"required": ["command"]}});
    let [checked, free] = [true, false].map(|strict| Writer {
        workload,
        settings,
        strict,
    });
    let mut schema = free.table(RECIPE, &[]);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "An orch recipe".into();
    schema["definitions"] = Map::from_iter(checked.definitions().chain(free.definitions())).into();
    schema["if"] = json!({"allOf": [no_program], "properties": {
        "extends": {"enum": Vec::from_iter(without_command.flatten())},
        "variant": {"if": {"type": "array"}, "then": {"items": no_program}, "else": no_program},
    }});
    schema["then"] = json!({"properties": checked.properties(RECIPE)});
    schema
}

/// Writes one of the schema's two versions: the strict one, or the one for recipes with a command.
struct Writer<'a> {
    workload: &'a WorkloadSchema,
    settings: &'a Json,
    /// Whether to reject parameters and metrics that the workload lacks. If not, the workload's
    /// are only offered as completions.
    strict: bool,
}

impl Writer<'_> {
    /// The JSON Schema of the value of the key `name`.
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

    /// Each field's JSON Schema and description, by name.
    fn properties(&self, fields: &[Field]) -> Map<String, Json> {
        let property = |Field(name, shape, description): &Field| {
            let schema = json!({"description": description, "allOf": [self.shape(name, shape)]});
            (name.to_string(), schema)
        };
        fields.iter().map(property).collect()
    }

    /// The JSON Schema of a table that has these fields and no others.
    fn table(&self, fields: &[Field], required: &[&str]) -> Json {
        json!({
            "type": "object",
            "properties": self.properties(fields),
            "required": required,
            "additionalProperties": false,
        })
    }

    /// The key of a definition in this version of the schema.
    fn definition_key(&self, name: &str) -> String {
        format!("{}-{name}", if self.strict { "checked" } else { "free" })
    }

    fn reference(&self, name: &str) -> Json {
        json!({"$ref": format!("#/definitions/{}", self.definition_key(name))})
    }

    /// `schema` in the strict version. In the other, any value is valid and `schema` is a suggestion.
    fn enforce_or_suggest(&self, schema: Json) -> Json {
        if self.strict {
            schema
        } else {
            json!({"anyOf": [schema, {}]})
        }
    }

    /// A table of parameters and `others`. In a table of `axes`, a parameter has a list of values.
    fn parameters(&self, axes: bool, others: &[Field]) -> Json {
        let kind = if axes { "values" } else { "value" };
        let property = |key: &String| (key.clone(), self.reference(&format!("{kind}-{key}")));
        let mut properties = Map::from_iter(self.workload.parameters.keys().map(property));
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

    /// The definitions that [`Shape::Defined`] refers to, and one for each parameter's values.
    fn definitions(&self) -> impl Iterator<Item = (String, Json)> {
        const LABELS: Field = Field("label", Many(&Text), "The rows that it applies to");
        let WorkloadSchema {
            parameters,
            metric,
            selection,
        } = self.workload;
        let mut variant = self.parameters(false, VARIANT);
        variant["required"] = json!(["label"]);
        // Unless it is a table, `command` is a parameter like any other.
        variant["properties"]["command"] = json!({
            "description": "This row's own program",
            "properties": self.properties(COMMAND),
            "additionalProperties": false,
        });
        // An empty `enum` is not a valid schema.
        let key = if parameters.is_empty() {
            json!({})
        } else {
            json!({"enum": Vec::from_iter(parameters.keys())})
        };
        let tables = [
            ("params", self.parameters(false, &[])),
            ("matrix", self.parameters(true, &[])),
            ("match", self.parameters(true, &[LABELS])),
            ("set", self.parameters(false, &[RESOURCES_FIELD])),
            ("variant", variant),
            ("key", self.enforce_or_suggest(key)),
            ("metric", self.enforce_or_suggest(metric.clone())),
            ("selection", self.enforce_or_suggest(selection.clone())),
        ];
        let values = |(key, schema): (&String, &Json)| {
            let one = self.enforce_or_suggest(schema.clone());
            let axis = many(&self.reference(&format!("value-{key}")));
            [("value", one), ("values", axis)].map(|(kind, mut definition)| {
                definition["description"] = schema["description"].clone();
                (self.definition_key(&format!("{kind}-{key}")), definition)
            })
        };
        let tables = tables.map(|(name, schema)| (self.definition_key(name), schema));
        tables.into_iter().chain(parameters.iter().flat_map(values))
    }
}

/// The schema of a list of items, for which a single item may be written.
fn many(item: &Json) -> Json {
    // With `anyOf`, an editor would underline the whole list for one bad item.
    json!({"items": item, "if": {"type": "array"}, "else": item})
}
