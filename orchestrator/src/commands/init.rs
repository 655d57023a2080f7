//! `orch init` and `orch schema`: the files for writing recipes of one's own.

use std::fs;
use std::path::Path;

use schemars::generate::SchemaSettings;
use sweeps::BuiltInRecipes;

use crate::built_in::{LIBRARY, write_new};
use crate::output::{emit, say};
use crate::settings::Settings;

/// The schema's file, beside the recipes.
const SCHEMA: &str = "schema.json";

pub fn run() -> anyhow::Result<()> {
    let schema = schema()?;
    let mut listing = String::new();
    for &(name, text) in LIBRARY.0.iter().chain([&(SCHEMA, &*schema)]) {
        let path = Path::new(BuiltInRecipes::FOLDER).join(name);
        let written = match name.ends_with(".toml") {
            true => format!("#:schema ./{SCHEMA}\n{text}"),
            false => text.to_owned(),
        };
        if write_new(&path, &written)? {
            listing += &format!("{}\n", path.display());
        } else if !fs::read_to_string(&path).is_ok_and(|own| own == written || own == text) {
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
    let schema = sweeps::json_schema(&cover_protocol::vocabulary(), settings, LIBRARY);
    Ok(serde_json::to_string_pretty(&schema)? + "\n")
}
