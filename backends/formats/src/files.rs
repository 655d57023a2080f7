//! Memory-mapped reads and atomic writes, with errors that name the file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;

/// Maps a file read-only.
pub fn map(path: &Path) -> Result<Mmap> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    // SAFETY: orch replaces its own files by renaming and never writes to an input. Like any user
    // of a mapping, it assumes that no other program truncates the file meanwhile.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// Maps a file and passes it to `read`. Any error names the file.
pub fn read_mapped<T>(path: &Path, read: impl FnOnce(Mmap) -> Result<T>) -> Result<T> {
    map(path)
        .and_then(read)
        .with_context(|| format!("cannot read `{}`", path.display()))
}

/// The error for a file that is not in the `expected` format. Recognises common causes, such as a
/// download that saved an HTML page.
pub(crate) fn wrong_format_error(bytes: &[u8], expected: &str) -> anyhow::Error {
    let start = bytes
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(bytes)
        .trim_ascii_start();
    let found = match start {
        [] => "it is empty",
        [b'<', ..] => "it is an HTML page: download the file itself",
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer: fetch the file with `git lfs pull`"
        }
        [b'P', b'K', ..] => "it is a zip archive",
        [0x1f, 0x8b, ..] => "it is compressed with gzip: unpack it",
        _ => return anyhow!("it is not {expected}"),
    };
    anyhow!("it is not {expected}; {found}")
}

/// Parses the JSON header that orch's safetensors files keep in the metadata entry `key`. Fails
/// unless the header's version is `format`.
pub fn read_header<T: DeserializeOwned>(metadata: &Metadata, key: &str, format: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Version {
        format: u32,
    }
    let entries = metadata.metadata().as_ref();
    let json = entries
        .and_then(|entries| entries.get(key))
        .with_context(|| format!("it is not a {key} that orch wrote"))?;
    let found = serde_json::from_str::<Version>(json)?.format;
    ensure!(
        found == format,
        "it has format {found}, and this release reads format {format}"
    );
    Ok(serde_json::from_str(json)?)
}

/// Writes a file atomically and durably with the content that `fill` produces. Creates missing
/// parent folders.
pub fn write_with(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || {
        create_parent(path)?;
        atomic_file::write(path, |file| fill(file))
    };
    attempt().with_context(|| format!("cannot write `{}`", path.display()))
}

/// The CRC-32 of the concatenation of `pieces`.
pub fn crc32<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut crc = flate2::Crc::new();
    for piece in pieces {
        crc.update(piece);
    }
    crc.sum()
}

/// Writes `bytes` as [`write_with`] does.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |mut file| Ok(file.write_all(bytes)?))
}

/// Creates the folder that is to contain `path`, and its ancestors.
pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
