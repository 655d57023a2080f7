//! The files that jobs read. Planning pins their content, and it is checked again before use.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::patterns::match_files;
use crate::digest::Encoder;
use crate::{Diagnostic, Digest, PlanContext, Workload, paths};

/// The start of the name of a [`CommandFolder`]. The rest is its path relative to the store.
const COMMAND_FOLDER_PREFIX: &str = "command in ";

/// A file or a folder, with the content that it had when the sweep was planned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// The workload's name for the input, by which it is found again on another host.
    pub name: String,
    /// The absolute path when the sweep was planned.
    pub path: PathBuf,
    pub content: Fingerprint,
}

/// What identifies an input's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fingerprint {
    File(Digest),
    /// The digests of the files that match some patterns, by name relative to the folder.
    Folder {
        patterns: Vec<String>,
        files: BTreeMap<String, Digest>,
    },
    /// The revision of a folder that never changes, such as one commit of a repository.
    Revision(String),
    /// A placeholder for an input that is not on this host.
    Absent,
}

/// The working directory of a user's command, and the patterns of the files that the command's
/// results depend on. [`crate::GraphBuilder::command_folder`] makes an [`Input`] of it.
#[derive(Debug)]
pub struct CommandFolder {
    pub(super) path: PathBuf,
    pub(super) patterns: Vec<String>,
    /// The input's name.
    pub(super) name: String,
    /// Distinguishes two commands that share a folder but depend on different files.
    pub(super) key: String,
}

impl CommandFolder {
    /// `path` must be canonical. The input is named relative to the store, so a project can move
    /// together with its store.
    pub fn new(path: &Path, patterns: Vec<String>, context: &PlanContext) -> Self {
        let from_store = paths::relative(path, &paths::canonical(&context.store));
        let name = format!("{COMMAND_FOLDER_PREFIX}{}", from_store.display());
        let mut key = Encoder::new(&name);
        for pattern in &patterns {
            key.text(pattern);
        }
        Self {
            path: path.into(),
            patterns,
            name,
            key: key.finish().to_string(),
        }
    }
}

/// Why an input cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("input changed: {} is not what it was when the sweep was planned", .0.display())]
    Changed(PathBuf),
    #[error("input changed: {} is new since the sweep was planned", .0.display())]
    Added(PathBuf),
    #[error("input changed: {} is gone", .0.display())]
    Gone(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("`{pattern}` is not a valid pattern: {cause}")]
    Pattern {
        pattern: String,
        cause: glob::PatternError,
    },
}

impl From<InputError> for Diagnostic {
    fn from(error: InputError) -> Self {
        Self::from_error(error)
    }
}

impl Input {
    /// The digest that is part of the id of each job that reads this input. No absolute path is in it.
    pub fn digest(&self) -> Digest {
        match &self.content {
            Fingerprint::File(digest) => *digest,
            Fingerprint::Folder { files, .. } => Encoder::new("folder")
                // A program may read undeclared files beside it, so a command's folder counts too.
                .text(self.path_from_store().unwrap_or_default())
                .digests(files.iter().map(|(name, digest)| (name, *digest)))
                .finish(),
            Fingerprint::Revision(revision) => Encoder::new("revision").text(revision).finish(),
            Fingerprint::Absent => Encoder::new("absent").text(&self.name).finish(),
        }
    }

    /// The folder relative to the store, if this input is a [`CommandFolder`].
    fn path_from_store(&self) -> Option<&str> {
        self.name.strip_prefix(COMMAND_FOLDER_PREFIX)
    }

    /// Finds the pinned content on this host: where the workload would look now, or else at the
    /// path that it had when the sweep was planned.
    pub fn resolve(
        &self,
        workload: &dyn Workload,
        context: &PlanContext,
    ) -> Result<PathBuf, InputError> {
        let mut candidates = match self.path_from_store() {
            Some(relative) => vec![paths::canonical(&context.store.join(relative))],
            None => workload.locate(self),
        };
        candidates.push(self.path.clone());
        let mut first_error = None;
        for path in candidates.iter().filter(|path| path.exists()) {
            match self.check_at(path, context) {
                Ok(()) => return Ok(paths::absolute(path)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| InputError::Gone(self.path.clone())))
    }

    /// Checks that `path` holds the pinned content.
    pub fn check_at(&self, path: &Path, context: &PlanContext) -> Result<(), InputError> {
        if !path.exists() {
            return Err(InputError::Gone(path.into()));
        }
        match &self.content {
            Fingerprint::File(digest) if context.file_digest(path)? == *digest => Ok(()),
            Fingerprint::Revision(_) => Ok(()),
            Fingerprint::File(_) | Fingerprint::Absent => Err(InputError::Changed(path.into())),
            Fingerprint::Folder { patterns, files } => {
                let matches = match_files(path, patterns, &context.store)?;
                let mut current = context.file_digests(path, &matches.files)?;
                for (name, pinned) in files {
                    match current.remove(name) {
                        Some(digest) if digest == *pinned => {}
                        Some(_) => return Err(InputError::Changed(path.join(name))),
                        None => return Err(InputError::Gone(path.join(name))),
                    }
                }
                match current.keys().next() {
                    Some(added) => Err(InputError::Added(path.join(added))),
                    None => Ok(()),
                }
            }
        }
    }
}
