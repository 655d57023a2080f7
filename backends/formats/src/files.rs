//! Mapping a file to read it, and writing one so that it appears whole or not at all.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

/// Maps a file read-only.
pub fn map(path: &Path) -> Result<Mmap> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    // SAFETY: orch replaces its own files by renaming and never writes to an input. That nobody
    // else truncates an input during a job is assumed, as by any mapping.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// Maps a file for `read`, naming it in any error.
pub fn read_mapped<T>(path: &Path, read: impl FnOnce(Mmap) -> Result<T>) -> Result<T> {
    map(path)
        .and_then(read)
        .with_context(|| format!("cannot read `{}`", path.display()))
}

/// The error for a file that does not start like `expected`, naming the usual accidents.
pub fn wrong_file(bytes: &[u8], expected: &str) -> anyhow::Error {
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

/// The JSON object that one of orch's safetensors files keeps under `key`, if its `format` is the
/// one that this release reads.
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

/// Lets `fill` write a temporary file, which takes the name `path` once it is on the disk.
pub fn write_with(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let file = temporary_beside(path)?;
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot write `{}`", path.display()))
}

/// The CRC-32 of these pieces, one after the other.
pub fn crc32<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut crc = flate2::Crc::new();
    pieces.into_iter().for_each(|piece| crc.update(piece));
    crc.sum()
}

/// Writes `bytes` as [`write_with`] does.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |mut file| Ok(file.write_all(bytes)?))
}

fn temporary_beside(path: &Path) -> std::io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // The umask decides who may read it, as for any other file in a shared store.
    tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

pub use read_header as header;
