//! `orch init` and `orch schema`: the built-in recipes as editable files, and their JSON Schema.

use std::fs;
use std::path::Path;

use schemars::generate::SchemaSettings;
use sweeps::BuiltInRecipes;

use crate::built_in::{self, RECIPES};
use crate::output::{emit, say};
use crate::recipes::write_new;
use crate::settings::Settings;

/// The name of the schema's file, which is written beside the recipes.
const SCHEMA: &str = "schema.json";

/// Writes the files that do not exist yet, and lists them.
pub fn run() -> anyhow::Result<()> {
    let schema = schema()?;
    let mut listing = String::new();
    for &(name, text) in RECIPES.0.iter().chain([&(SCHEMA, &*schema)]) {
        let path = Path::new(BuiltInRecipes::FOLDER).join(name);
        let content = if name.ends_with(".toml") {
            format!("#:schema ./{SCHEMA}\n{text}")
        } else {
            text.to_owned()
        };
        if write_new(&path, &content)? {
            listing += &format!("{}\n", path.display());
        } else if !fs::read_to_string(&path)
            .is_ok_and(|existing| existing == content || existing == text)
        {
            say(&format!(
                "kept {}, which differs from the built-in one; move it away to get that",
                path.display()
            ));
        }
    }
    if listing.is_empty() {
        say("nothing to write: every file is there");
    }
    Ok(emit(listing)?)
}

/// The JSON Schema of recipes.
pub fn schema() -> anyhow::Result<String> {
    let inline = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let settings = inline.into_generator().into_root_schema_for::<Settings>();
    let settings = &settings.as_value()["properties"];
    let schema = sweeps::json_schema(&built_in::workload_schema(), settings, RECIPES);
    Ok(serde_json::to_string_pretty(&schema)? + "\n")
}
