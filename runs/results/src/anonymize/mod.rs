//! Removes what identifies a user or a machine from output that is meant to be published.

mod table;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::{Uid, User};
use regex::{Captures, Regex};

/// User and host names that are not masked: they identify nobody, and occur as ordinary words.
const COMMON_NAMES: [&str; 7] = ["adam", "cpu", "gpu", "localhost", "root", "test", "user"];
/// An environment variable whose name has one of these suffixes holds a credential.
const SECRET_SUFFIXES: [&str; 4] = ["KEY", "PASSWORD", "SECRET", "TOKEN"];
const MIN_SECRET_LENGTH: usize = 12;

/// Matches one character of a file name. Punctuation that ends a path in prose is excluded.
const NAME_CHAR: &str = r#"[^\s/"'`,;:<>|()\[\]{}]"#;

/// Matches the end of an ANSI colour code, or an escaped control character such as `\n`. A name or
/// path may follow one directly, although the match ends in a letter.
const ESCAPE: &str = r"\[[\d;]*[mK]|\\[nrt]";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the variable parts of the pattern are escaped")
}

static URL: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\b[A-Za-z][A-Za-z0-9+.-]*://(?<rest>[^\s"'`,<>|()\[\]{}]+)"#));

/// Patterns that need no knowledge of this machine, each with its replacement.
static PATTERNS: LazyLock<[(Regex, &str); 4]> = LazyLock::new(|| {
    let credential =
        r#"(?i)((?:api[_-]?key|password|secret|token)["']?\s*[=:]\s*["']?)[\w.+/-]{20,}"#;
    // A git remote or an scp target, or else a mail address.
    let address =
        format!(r"[\w.+-]+@(?:[A-Za-z][\w.-]*:(?:/|{NAME_CHAR})+|[\w.-]+\.[A-Za-z]{{2,}}\b)");
    let institution = r"\b(?:[\w-]+\.)+(?:(?:ac|edu)\.[a-z]{2}|edu|gov)\b";
    [
        (regex(credential), "${1}<secret>"),
        (regex(&address), "<address>"),
        (regex(institution), "<host>"),
        (regex(r"\b\d{1,3}(?:\.\d{1,3}){3}(:\d+)"), "<host>${1}"),
    ]
});

/// Shortens absolute paths and URLs to their last part, and masks host names, user names and
/// credentials.
#[derive(Debug)]
pub struct Anonymizer {
    /// The folders of which no component may be shown, longest first.
    folders: Vec<String>,
    /// Matches an absolute path (`path`) and the text that precedes it (`before`).
    paths: Regex,
    /// Patterns for the host names and the user names, each with its replacement.
    names: Vec<(Regex, &'static str)>,
    /// The values of the environment variables that hold credentials.
    secrets: Vec<String>,
}

impl Anonymizer {
    /// An anonymizer for the current user and machine, and for further `hosts` and `folders`.
    pub fn new(mut hosts: Vec<String>, mut folders: Vec<PathBuf>) -> Self {
        hosts.push(store::hostname());
        folders.extend(env::home_dir().into_iter().chain(env::current_dir()));
        let resolved = Vec::from_iter(folders.iter().flat_map(|folder| folder.canonicalize()));
        folders.extend(resolved);
        let secrets = env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok()?;
            let value = value.into_string().ok()?;
            let is_secret = SECRET_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
            (is_secret && value.len() >= MIN_SECRET_LENGTH).then_some(value)
        });
        Self::from_parts(&hosts, &user_names(), &folders, secrets.collect())
    }

    /// An anonymizer that hides these hosts, users and secrets, and these folders and their ancestors.
    fn from_parts(
        hosts: &[String],
        users: &[String],
        folders: &[PathBuf],
        secrets: Vec<String>,
    ) -> Self {
        let ancestors = folders.iter().flat_map(|folder| folder.ancestors());
        let ancestors =
            ancestors.filter(|folder| folder.is_absolute() && folder.parent().is_some());
        let mut folders = Vec::from_iter(ancestors.map(|folder| folder.display().to_string()));
        folders.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        folders.dedup();
        let short_hosts = hosts.iter().filter_map(|host| host.split('.').next());
        let mut names = Vec::new();
        if let Some(pattern) = whole_words(short_hosts, r"(?:\.[\w-]+)*") {
            names.push((pattern, "${1}<host>${2}"));
        }
        if let Some(pattern) = whole_words(users.iter().map(String::as_str), "") {
            names.push((pattern, "${1}<user>${2}"));
        }
        Self {
            paths: path_pattern(&folders),
            names,
            folders,
            secrets,
        }
    }

    /// Anonymizes a text. Only the last component of each path is kept.
    pub fn text(&self, text: &str) -> String {
        self.text_with_depth(text, 1)
    }

    /// As [`Self::text`], but keeps up to `depth` trailing components of each path.
    fn text_with_depth(&self, text: &str, depth: usize) -> String {
        let mut text = text.to_owned();
        for secret in &self.secrets {
            text = text.replace(secret, "<secret>");
        }
        text = URL
            .replace_all(&text, |url: &Captures<'_>| {
                self.shorten_url(&url["rest"], depth)
            })
            .into_owned();
        for (pattern, mask) in &*PATTERNS {
            text = pattern.replace_all(&text, *mask).into_owned();
        }
        let shorten = |found: &Captures<'_>| {
            found["before"].to_owned() + &self.shorten_path(&found["path"], depth)
        };
        text = self.paths.replace_all(&text, shorten).into_owned();
        for (name, mask) in &self.names {
            // Two names with one character between them cannot both match in one pass.
            for _ in 0..2 {
                text = name.replace_all(&text, *mask).into_owned();
            }
        }
        text
    }

    /// Reduces a URL to its file name. `rest` is the part after `://`.
    fn shorten_url(&self, rest: &str, depth: usize) -> String {
        if rest.starts_with('/') {
            return self.shorten_path(rest, depth);
        }
        let path = rest.split(['?', '#']).next().unwrap_or_default();
        let name = path
            .split_once('/')
            .and_then(|(_, path)| path.rsplit('/').next());
        match name.filter(|name| name.contains('.') && !name.ends_with(".git")) {
            Some(name) => format!(".../{name}"),
            None => "<url>".to_owned(),
        }
    }

    /// Reduces a path to at most `depth` trailing components, none of which names a user or a site.
    fn shorten_path(&self, path: &str, depth: usize) -> String {
        let path = Path::new(path);
        let parts = Vec::from_iter(path.iter().map(|part| part.to_string_lossy()));
        let known = self.folders.iter().find(|folder| path.starts_with(folder));
        let known = known.map_or(0, |folder| Path::new(folder).iter().count());
        let account = parts
            .iter()
            .position(|part| part == "home" || part == "Users");
        let private = known.max(account.map_or(0, |position| position + 2));
        // The top folders, as in /scratch/alice, name the site and the user.
        let top = 3.min(parts.len() - 1);
        let first = parts.len().saturating_sub(depth).max(private).max(top);
        match parts.get(first..) {
            Some([]) | None => "<path>".to_owned(),
            Some(kept) => format!(".../{}", kept.join("/")),
        }
    }
}

/// The pattern for [`Anonymizer::paths`]. A path starts with one of `folders`, with `~user/`, or
/// with two components below the root.
fn path_pattern(folders: &[String]) -> Regex {
    // A known folder is matched literally, since its name may contain any character.
    let known = folders.iter().filter(|folder| folder.rfind('/') > Some(0));
    let known: String = known
        .map(|folder| regex::escape(folder) + r"\b{end-half}|")
        .collect();
    // A folder's name may contain spaces, but a space after a file name ends the path.
    let component = format!(r"/+(?:[\w-]+(?: [\w(&][\w()&-]*){{1,3}}/+)*{NAME_CHAR}+");
    let start = format!(r"{known}~[A-Za-z][\w.-]*{component}|/{NAME_CHAR}+{component}");
    // What may precede a path. This excludes relative paths, fractions and closing tags.
    let before = format!(r"^|_|[^\w./<)\]}}*~-]|(?:^|\s)-[A-Za-z]|{ESCAPE}");
    regex(&format!(
        "(?<before>{before})(?<path>(?:{start}){NAME_CHAR}*(?:{component})*)"
    ))
}

/// The current user's names: the values of `USER` and `LOGNAME`, and the account's name.
pub fn user_names() -> Vec<String> {
    let mut names = Vec::from_iter(["USER", "LOGNAME"].into_iter().flat_map(env::var));
    if let Ok(Some(account)) = User::from_uid(Uid::current()) {
        names.push(account.name);
    }
    names
}

/// Matches any of `names` followed by `suffix`, as a whole word. `None` if no name needs masking.
fn whole_words<'a>(names: impl Iterator<Item = &'a str>, suffix: &str) -> Option<Regex> {
    let is_identifying = |name: &&str| {
        name.len() > 1 && name.contains(char::is_alphabetic) && !COMMON_NAMES.contains(name)
    };
    let mut names = Vec::from_iter(names.filter(is_identifying).map(regex::escape));
    names.sort_unstable_by(|a, b| b.cmp(a));
    names.dedup();
    let edge = r"[^\p{L}\p{N}]";
    let pattern = format!(
        "(^|{edge}|{ESCAPE})(?i:{}){suffix}($|{edge})",
        names.join("|")
    );
    (!names.is_empty()).then(|| regex(&pattern))
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn anonymizer() -> Anonymizer {
        Anonymizer::from_parts(
            &["node17.lab.test".to_owned()],
            &["zelda".to_owned(), "adam".to_owned()],
            &["/work/zelda/my (new) thesis".into()],
            vec!["0123456789abcdef".to_owned()],
        )
    }

    #[test]
    fn identifying_text_is_removed() {
        for (text, wanted) in [
            ("/data/lab/train.csv", ".../train.csv"),
            ("/data/train.csv", ".../train.csv"),
            ("/mnt/Lab Share/x y/a.pt", ".../a.pt"),
            ("in /work/zelda/my (new) thesis now", "in <path> now"),
            ("/work/zelda/my (new) thesis/src/a.py:3", ".../a.py:3"),
            ("/mnt/data (old)/lab/a.pt", ".../a.pt"),
            (r"[35m/a/b \n/c/d [1mzelda", r"[35m.../b \n.../d [1m<user>"),
            ("acc_/a/b/c", "acc_.../c"),
            ("/work/zelda2/a.py", ".../a.py"),
            ("File \"/opt/py/m.py\", line 2", "File \".../m.py\", line 2"),
            (
                "python /a/b.py d/e --x=/f/g",
                "python .../b.py d/e --x=.../g",
            ),
            ("cc -I/opt/x/include", "cc -I.../include"),
            ("PATH=/a/b:/c/d", "PATH=.../b:.../d"),
            ("[/a/b, /c/d]", "[.../b, .../d]"),
            ("/home/link and ~link/x", "<path> and .../x"),
            (
                "file:///a/b/c.db s3://lab/d/e.csv?k=1",
                ".../c.db .../e.csv",
            ),
            ("https://me:pw@git.test/me/repo.git", "<url>"),
            (
                "git@git.test:me/repo.git me@lab.test",
                "<address> <address>",
            ),
            ("node17 node17.lab.test NODE17:0", "<host> <host> <host>:0"),
            ("db.cs.example.edu, 127.0.0.2:80", "<host>, <host>:80"),
            ("../zelda/run_zelda_1", "../<user>/run_<user>_1"),
            ("it is 0123456789abcdef", "it is <secret>"),
            ("HF_TOKEN=hf_abcdefghijklmnopqrst", "HF_TOKEN=<secret>"),
        ] {
            assert_eq!(anonymizer().text(text), wanted);
        }
    }

    #[test]
    fn other_text_stays_as_it_is() {
        for text in [
            "w/o gate, a / b, 3/5, 2 it/s, val/acc, (a)/(b)/c",
            "data/train.csv ../data/x ./a/b ~/data/x",
            "</svg></b>",
            "adam node170 zeldas Qwen/Qwen2.5-7B@v1.0 acc@5 AP@0.5:0.95",
            "max_tokens=512 cudnn 9.1.0.70 torch.nn.Module",
        ] {
            assert_eq!(anonymizer().text(text), text);
        }
    }
}
