//! What users call a model or a run on the hub.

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
    /// `None` if the text is not a hub name. No part of one can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, MAIN));
        let is_name = repository.split('/').count() == 2
            && repository
                .split('/')
                .chain(revision.split('/'))
                .all(is_word);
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

    /// Whether its revision is a commit, which cannot move as a branch or a tag can.
    pub fn is_pinned(&self) -> bool {
        is_commit(&self.revision)
    }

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

/// A run's folder in a model repository: `owner/name[@revision]/folder`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subfolder {
    pub(super) model: ModelName,
    pub(super) path: String,
}

impl Subfolder {
    /// `None` if the text is not such a name. No part of one can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (second, _) = text.match_indices(['/', ':']).nth(1)?;
        let folder = text[second + 1..].trim_end_matches('/');
        folder.split('/').all(is_word).then_some(Self {
            model: ModelName::parse(&text[..second])?,
            path: folder.into(),
        })
    }
}

fn is_word(word: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
