//! How a running sweep is seen and steered from another terminal, without a daemon.
//!
//! Each coordinator keeps one file locked for as long as it lives. Others append their requests to
//! that file, and read what it reports from a second one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::{self, entries, name_of};
use crate::lease::LEASE;
use crate::{IoContext, Lease, Store, StoreError, SweepId, now, read_json, replace_json};

const REQUESTS: &str = "requests";

/// A coordinator's own end of its files.
#[derive(Debug)]
pub struct Session {
    handle: SessionHandle,
    holder: Lease,
    requests: File,
    unread: Vec<u8>,
}

/// A coordinator, as other processes see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionHandle {
    /// The sweep that it runs.
    pub sweep: SweepId,
    requests: PathBuf,
}

impl Store {
    pub(crate) fn live_folder(&self) -> PathBuf {
        self.root().join("live")
    }

    /// Fails if the store's file system cannot lock files. This leaves nothing behind.
    pub fn check_locks(&self) -> Result<(), StoreError> {
        let nearest = self.root().ancestors().find(|folder| folder.exists());
        let folder = nearest.unwrap_or(self.root());
        let file = tempfile::tempfile_in(folder).io_context("write into", folder)?;
        file.lock().io_context("lock", self.root())
    }

    /// Announces that this process runs `sweep`, until the session is dropped.
    pub fn begin_session(&self, sweep: SweepId) -> Result<Session, StoreError> {
        let folder = self.live_folder();
        let name = format!(
            "{sweep}-{}-{:.0}.{REQUESTS}",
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
        requests.lock().io_context("lock", &path)?;
        let handle = SessionHandle {
            sweep,
            requests: path,
        };
        let session = Session {
            handle,
            holder: Lease::new(sweep, &folder)?,
            requests,
            unread: Vec::new(),
        };
        // In this order, of two hosts that begin together at least one sees the other.
        session.holder.renew(&session.handle.lease_file())?;
        self.check_no_remote_lease()?;
        Ok(session)
    }

    /// The coordinators that are alive.
    pub fn sessions(&self) -> Result<Vec<SessionHandle>, StoreError> {
        let mut alive = Vec::new();
        for requests in entries(&self.live_folder())? {
            if let Some((sweep, rest)) = name_of(&requests).split_once('-')
                && rest.ends_with(REQUESTS)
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
    /// Replaces what others read with [`SessionHandle::report`], and renews the lease.
    pub fn publish(&self, report: &impl Serialize) -> Result<(), StoreError> {
        self.holder.renew(&self.handle.lease_file())?;
        replace_json(&self.handle.report_file(), report)
    }

    /// The requests that have arrived since the last call. Unknown ones are passed over.
    pub fn requests<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, StoreError> {
        self.requests
            .read_to_end(&mut self.unread)
            .io_context("read", &self.handle.requests)?;
        let whole = self
            .unread
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1);
        let lines: Vec<u8> = self.unread.drain(..whole).collect();
        Ok(lines
            .split(|&byte| byte == b'\n')
            .flat_map(serde_json::from_slice)
            .collect())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // What stays is unlocked, and so harmless until `gc` takes it.
        let _ = fs::remove_file(self.handle.report_file());
        let _ = fs::remove_file(self.handle.lease_file());
        let _ = fs::remove_file(&self.handle.requests);
    }
}

impl SessionHandle {
    pub(crate) fn report_file(&self) -> PathBuf {
        self.requests.with_extension("json")
    }

    fn lease_file(&self) -> PathBuf {
        self.requests.with_extension(LEASE)
    }

    pub(crate) fn owns(&self, path: &PathBuf) -> bool {
        *path == self.requests || *path == self.report_file() || *path == self.lease_file()
    }

    /// Whether the coordinator still runs.
    pub fn is_alive(&self) -> Result<bool, StoreError> {
        files::is_locked(&self.requests)
    }

    /// What it last published.
    pub fn report<T: DeserializeOwned>(&self) -> Result<Option<T>, StoreError> {
        read_json(&self.report_file())
    }

    /// Leaves a request. One that comes after the coordinator's end is dropped.
    pub fn send(&self, request: &impl Serialize) -> Result<(), StoreError> {
        let mut line = files::json(request, &self.requests)?;
        line.push(b'\n');
        let file = File::options().append(true).open(&self.requests);
        let sent = file.and_then(|mut file| file.write_all(&line));
        files::if_present(sent)
            .map(drop)
            .io_context("write", &self.requests)
    }
}
