//! The workload of a `[command]` recipe: one run of a user's program for each set of parameters.

use std::path::PathBuf;

use crate::{Host, Input, paths};

/// The stage of a user's program, and the role of its job and of its folder.
pub const COMMAND: &str = "command";

/// Starts the name of a command's input. The rest is its folder, relative to the store.
const FOLDER: &str = "command in ";

/// Where a command's folder is on this host, if `input` is one.
pub(crate) fn folder_of(input: &Input, host: &Host) -> Option<PathBuf> {
    let from_store = input.name.strip_prefix(FOLDER)?;
    Some(paths::real(&host.store.join(from_store)))
}
