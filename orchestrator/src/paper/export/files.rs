//! Collects the files of an export, so that nothing is written before all checks have passed.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use formats::files;
use rayon::prelude::*;
use sweeps::Run;

use super::names::numbered;

/// The files that an export will write.
#[derive(Default)]
pub struct ExportFiles {
    /// For each requested path, the distinct texts that were added under it, each with its index.
    texts: BTreeMap<PathBuf, HashMap<String, usize>>,
    /// The source and the destination of each file to copy.
    copies: Vec<(PathBuf, PathBuf)>,
    /// The output of the command: a line for each folder or file, with the table row that it holds.
    pub listing: String,
}

/// `path` with [`numbered`] applied to its stem.
fn numbered_path(path: &Path, index: usize) -> PathBuf {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = path.with_file_name(numbered(&stem, index));
    name.with_added_extension(path.extension().unwrap_or_default())
}

impl ExportFiles {
    /// Adds a text file, and returns its path. The path gets a number if it already holds another text.
    pub fn add(&mut self, path: PathBuf, text: String) -> PathBuf {
        let texts = self.texts.entry(path.clone()).or_default();
        let next = texts.len();
        numbered_path(&path, *texts.entry(text).or_insert(next))
    }

    /// Adds a copy of an existing file.
    pub fn copy(&mut self, from: PathBuf, to: PathBuf) {
        self.copies.push((from, to));
    }

    /// Adds a line to the listing, which says that `path` holds `run`.
    pub fn list(&mut self, path: &Path, run: &Run) {
        let cell = run
            .cell
            .iter()
            .map(|(key, value)| format!(" {key}={value}"));
        let cell = String::from_iter(cell);
        self.listing += &format!("{}  {}{cell}\n", path.display(), run.label);
    }

    /// Writes all files, in parallel because each write waits for its own sync.
    pub fn write(&self) -> Result<()> {
        self.texts.par_iter().try_for_each(|(path, texts)| {
            for (text, &index) in texts {
                files::write(&numbered_path(path, index), text.as_bytes())?;
            }
            anyhow::Ok(())
        })?;
        self.copies.par_iter().try_for_each(|(from, to)| {
            let mut from =
                File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
            files::write_with(to, |mut file| {
                Ok(std::io::copy(&mut from, &mut file).map(drop)?)
            })
        })
    }
}
