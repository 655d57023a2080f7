//! Lets other processes see and control a running sweep, without a daemon.
//!
//! A session is one run of a sweep's coordinator. It has three files in the store's `live` folder:
//! a requests file, which the coordinator keeps locked and other processes append to; a report of
//! the sweep's progress; and a [`Lease`] for other hosts.

mod lease;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::{self, file_name, list_folder};
use crate::{IoContext, Store, StoreError, SweepId, now, read_json, replace_json};
pub use lease::{Lease, hostname};

const REQUESTS_EXTENSION: &str = "requests";

/// The coordinator's side of a session. Dropping it ends the session.
#[derive(Debug)]
pub struct Session {
    handle: SessionHandle,
    lease: Lease,
    requests: File,
    /// Bytes read from `requests` that do not form a complete line yet.
    buffer: Vec<u8>,
}

/// Another process's side of a [`Session`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionHandle {
    /// The sweep that the session's coordinator runs.
    pub sweep: SweepId,
    requests: PathBuf,
}

impl Store {
    /// Registers this process as a coordinator of `sweep`. Fails if another host is using the
    /// store.
    pub fn begin_session(&self, sweep: SweepId) -> Result<Session, StoreError> {
        let folder = self.live_folder();
        let name = format!(
            "{sweep}-{}-{:.0}.{REQUESTS_EXTENSION}",
            std::process::id(),
            now() * 1e6
        );
        let path = folder.join(name);
        let open = || {
            fs::create_dir_all(&folder)?;
            File::create_new(&path)
        };
        self.check_locks()?;
        let requests = open().io_context("create", &path)?;
        requests
            .lock()
            .map_err(|cause| StoreError::lock(&path, cause))?;
        let handle = SessionHandle {
            sweep,
            requests: path,
        };
        let session = Session {
            handle,
            lease: Lease::new(sweep, &folder)?,
            requests,
            buffer: Vec::new(),
        };
        // The lease is written before the check, so that if two hosts start together, at least one
        // sees the other.
        session.lease.renew(&session.handle.lease_file())?;
        self.check_no_remote_lease()?;
        Ok(session)
    }

    /// The sessions whose coordinator is running.
    pub fn sessions(&self) -> Result<Vec<SessionHandle>, StoreError> {
        let mut alive = Vec::new();
        for requests in list_folder(&self.live_folder())? {
            if let Some((sweep, rest)) = file_name(&requests).split_once('-')
                && rest.ends_with(REQUESTS_EXTENSION)
                && let Ok(sweep) = sweep.parse()
                && files::is_locked(&requests)?
            {
                alive.push(SessionHandle { sweep, requests });
            }
        }
        Ok(alive)
    }
}

impl Session {
    /// Replaces the report that [`SessionHandle::report`] returns, and renews the lease.
    pub fn publish(&self, report: &impl Serialize) -> Result<(), StoreError> {
        self.lease.renew(&self.handle.lease_file())?;
        replace_json(&self.handle.report_file(), report)
    }

    /// The requests that have arrived since the last call. Lines that do not parse are skipped.
    pub fn requests<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, StoreError> {
        self.requests
            .read_to_end(&mut self.buffer)
            .io_context("read", &self.handle.requests)?;
        let complete_bytes = self
            .buffer
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1);
        let lines: Vec<u8> = self.buffer.drain(..complete_bytes).collect();
        Ok(lines
            .split(|&byte| byte == b'\n')
            .flat_map(serde_json::from_slice)
            .collect())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A file that cannot be deleted is no longer locked, so it is harmless until `gc` deletes
        // it.
        let _ = fs::remove_file(self.handle.report_file());
        let _ = fs::remove_file(self.handle.lease_file());
        let _ = fs::remove_file(&self.handle.requests);
    }
}

impl SessionHandle {
    fn report_file(&self) -> PathBuf {
        self.requests.with_extension("json")
    }

    fn lease_file(&self) -> PathBuf {
        self.requests.with_extension(lease::EXTENSION)
    }

    /// Whether `path` is one of this session's files.
    pub(crate) fn owns(&self, path: &Path) -> bool {
        path == self.requests || path == self.report_file() || path == self.lease_file()
    }

    /// The file that the coordinator keeps locked while it runs.
    pub fn lock_file(&self) -> &Path {
        &self.requests
    }

    /// Whether the coordinator is still running.
    pub fn is_alive(&self) -> Result<bool, StoreError> {
        files::is_locked(&self.requests)
    }

    /// The coordinator's latest report; see [`Session::publish`].
    pub fn report<T: DeserializeOwned>(&self) -> Result<Option<T>, StoreError> {
        read_json(&self.report_file())
    }

    /// Sends a request to the coordinator. The request is dropped if the session has ended.
    pub fn send(&self, request: &impl Serialize) -> Result<(), StoreError> {
        let mut line = files::to_json(request, &self.requests)?;
        line.push(b'\n');
        let file = File::options().append(true).open(&self.requests);
        let sent = file.and_then(|mut file| file.write_all(&line));
        files::if_present(sent)
            .map(drop)
            .io_context("write", &self.requests)
    }
}
