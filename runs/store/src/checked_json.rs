//! JSON files whose first field is a checksum of the other fields, to detect corruption that still
//! parses.

use std::fs;
use std::path::Path;

use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};

use crate::files::{self, if_present};
use crate::{IoContext, StoreError};

const FIELD_START: &[u8] = b"{\"checksum\":\"";
const FIELD_END: &[u8] = b"\",";
const HEX_DIGITS: usize = 2 * blake3::OUT_LEN;

/// Serializes `value` with a checksum, for the file at `path`. `value` must serialize as an object
/// with at least one field.
pub(crate) fn encode(value: &impl Serialize, path: &Path) -> Result<Vec<u8>, StoreError> {
    let object = files::to_json(value, path)?;
    let fields = &object[1..];
    let checksum = blake3::hash(fields).to_hex();
    Ok([FIELD_START, checksum.as_bytes(), FIELD_END, fields].concat())
}

/// Reads and verifies a file, if it exists. Files of release 0.1.0 have no checksum, and are not
/// verified.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StoreError> {
    let Some(bytes) = if_present(fs::read(path)).io_context("read", path)? else {
        return Ok(None);
    };
    let parsed = serde_json::from_slice(&bytes).and_then(|value| {
        if has_wrong_checksum(&bytes) {
            return Err(serde_json::Error::custom("its content has changed"));
        }
        Ok(Some(value))
    });
    parsed.map_err(|cause| StoreError::Damaged {
        path: path.into(),
        cause,
    })
}

/// Whether the file starts with a checksum that does not match. A file without one passes.
fn has_wrong_checksum(bytes: &[u8]) -> bool {
    let Some(rest) = bytes.strip_prefix(FIELD_START) else {
        return false;
    };
    let fields = rest.get(HEX_DIGITS + FIELD_END.len()..).unwrap_or_default();
    !rest.starts_with(blake3::hash(fields).to_hex().as_bytes())
}
