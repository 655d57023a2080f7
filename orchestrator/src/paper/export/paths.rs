//! Shortens the paths in exported files, which may be published, so that they identify no user or host.

use std::env;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

/// Writes absolute paths so that they reveal nothing outside the working directory.
pub struct PublicPaths {
    working_directory: PathBuf,
    /// The names of the user, the user's home folder and the host.
    private_names: Vec<OsString>,
}

impl PublicPaths {
    pub fn new() -> std::io::Result<Self> {
        let mut private_names =
            Vec::from_iter(results::user_names().into_iter().map(OsString::from));
        private_names.push(store::hostname().into());
        private_names.extend(env::home_dir().and_then(|home| Some(home.file_name()?.into())));
        Ok(Self {
            working_directory: env::current_dir()?,
            private_names,
        })
    }

    /// `path` relative to the working directory. If it lies outside, or a private name is part of it,
    /// only its last component. The result starts with `./`, so that it is not read as a hub name.
    pub fn relative(&self, path: &Path) -> String {
        let is_public = |part: Component| match part {
            Component::Normal(name) => !self.private_names.iter().any(|private| private == name),
            _ => false,
        };
        let shown = match path.strip_prefix(&self.working_directory) {
            Ok(inside)
                if self.working_directory.parent().is_some()
                    && inside.components().all(is_public) =>
            {
                inside.as_os_str()
            }
            _ => path.file_name().unwrap_or_default(),
        };
        format!("./{}", shown.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_part_below_the_working_directory_is_shown() {
        for (working_directory, path, wanted) in [
            ("/home/ada/p", "/home/ada/p/data/a.pkl", "./data/a.pkl"),
            ("/home/ada/p", "/scratch/lab/a.pkl", "./a.pkl"),
            ("/home/ada/p", "/home/ada/p/../../lab/a.pkl", "./a.pkl"),
            ("/scratch", "/scratch/ada/model", "./model"),
            ("/", "/scratch/lab/model", "./model"),
        ] {
            let paths = PublicPaths {
                working_directory: working_directory.into(),
                private_names: vec!["ada".into()],
            };
            assert_eq!(paths.relative(path.as_ref()), wanted);
        }
    }
}
