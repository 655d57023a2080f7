//! The files of an export, gathered before any is written.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use formats::files;
use rayon::prelude::*;
use sweeps::Run;

use super::names::numbered;

#[derive(Default)]
pub struct Files {
    /// By the path that they asked for, the texts that differ, each with its place.
    texts: BTreeMap<PathBuf, HashMap<String, usize>>,
    /// To where, and from where.
    copies: Vec<(PathBuf, PathBuf)>,
    /// Which row went where.
    pub listing: String,
}

fn numbered_path(path: &Path, place: usize) -> PathBuf {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = path.with_file_name(numbered(&stem, place));
    name.with_added_extension(path.extension().unwrap_or_default())
}

impl Files {
    /// Adds a file and gives its path, with a number after the stem if another text has its name.
    pub fn add(&mut self, path: PathBuf, text: String) -> PathBuf {
        let texts = self.texts.entry(path.clone()).or_default();
        let next = texts.len();
        numbered_path(&path, *texts.entry(text).or_insert(next))
    }

    pub fn copy(&mut self, from: PathBuf, to: PathBuf) {
        self.copies.push((to, from));
    }

    /// Notes that a row went to a folder or a file.
    pub fn list(&mut self, path: &Path, run: &Run) {
        let cell = run
            .cell
            .iter()
            .map(|(key, value)| format!(" {key}={value}"));
        let cell = String::from_iter(cell);
        self.listing += &format!("{}  {}{cell}\n", path.display(), run.label);
    }

    /// Writes side by side, since each file waits for the disk.
    pub fn write(&self) -> Result<()> {
        self.texts.par_iter().try_for_each(|(path, texts)| {
            let write = |(text, &place): (&String, _)| {
                files::write(&numbered_path(path, place), text.as_bytes())
            };
            texts.iter().try_for_each(write)
        })?;
        self.copies.par_iter().try_for_each(|(to, from)| {
            let mut from =
                File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
            files::write_with(to, |mut file| {
                Ok(std::io::copy(&mut from, &mut file).map(drop)?)
            })
        })
    }
}
