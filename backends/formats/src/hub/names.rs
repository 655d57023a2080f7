//! The names of models on the hub, and of folders in them.

use std::fmt;

const MAIN: &str = "main";

/// `owner/name`, with an optional `@revision`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl ModelName {
    /// Returns `None` if the text is not a hub name. A valid name cannot form a path outside the
    /// cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, MAIN));
        let is_name = repository.split('/').count() == 2
            && repository
                .split('/')
                .chain(revision.split('/'))
                .all(is_path_segment);
        is_name.then(|| Self {
            repository: repository.into(),
            revision: revision.into(),
        })
    }

    /// The same repository at another revision.
    pub fn at(&self, revision: &str) -> Self {
        Self {
            repository: self.repository.clone(),
            revision: revision.into(),
        }
    }

    /// Whether the revision is a commit, and not a branch or a tag that could move.
    pub fn is_pinned(&self) -> bool {
        is_commit(&self.revision)
    }

    /// The name of the model's folder in the cache.
    pub(super) fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.revision {
            MAIN => f.write_str(&self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}

/// A folder in a model repository: `owner/name[@revision]/folder`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subfolder {
    pub(super) model: ModelName,
    pub(super) path: String,
}

impl Subfolder {
    /// Returns `None` if the text does not have that form. A valid name cannot form a path outside
    /// the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (end_of_model, _) = text.match_indices(['/', ':']).nth(1)?;
        let folder = text[end_of_model + 1..].trim_end_matches('/');
        folder.split('/').all(is_path_segment).then_some(Self {
            model: ModelName::parse(&text[..end_of_model])?,
            path: folder.into(),
        })
    }
}

fn is_path_segment(segment: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !segment.is_empty() && !segment.starts_with('.') && segment.chars().all(allowed)
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
