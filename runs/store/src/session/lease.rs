//! Leases keep two hosts from running sweeps in one store, since some network file systems do not
//! share locks between hosts.

use std::fmt;
use std::path::Path;

use nix::unistd::{Uid, User, gethostname};
use serde::{Deserialize, Serialize};

use crate::files::{inode, list_folder};
use crate::{Store, StoreError, SweepId, now, read_json, replace_json};

/// The extension of a lease file.
pub(super) const EXTENSION: &str = "lease";
/// A lease expires if it is not renewed for this long.
const EXPIRY_SECONDS: f64 = 180.0;

/// The name of this host.
pub fn hostname() -> String {
    gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// A coordinator's notice to other hosts that it is using the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    host: String,
    user: String,
    pid: u32,
    sweep: SweepId,
    /// The inode of the folder with the lease file, so that the lease does not apply to a copy of
    /// the store.
    #[serde(rename = "folder")]
    folder_inode: u64,
    /// In seconds since the Unix epoch.
    #[serde(rename = "at")]
    renewed_at: f64,
}

impl Lease {
    /// A lease for this process, to be written in `folder`.
    pub(super) fn new(sweep: SweepId, folder: &Path) -> Result<Self, StoreError> {
        let uid = Uid::current();
        let user = User::from_uid(uid).ok().flatten();
        Ok(Self {
            host: hostname(),
            user: user.map_or_else(|| uid.to_string(), |user| user.name),
            pid: std::process::id(),
            sweep,
            folder_inode: inode(folder)?,
            renewed_at: now(),
        })
    }

    /// Writes the lease to `path`, with the current time.
    pub(super) fn renew(&self, path: &Path) -> Result<(), StoreError> {
        replace_json(
            path,
            &Self {
                renewed_at: now(),
                ..self.clone()
            },
        )
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sweep = self.sweep.to_string();
        let ago = (now() - self.renewed_at).max(0.0);
        write!(
            f,
            "{} on {} (process {}, sweep {sweep:.10}, last heard {ago:.0}s ago)",
            self.user, self.host, self.pid
        )
    }
}

impl Store {
    /// The unexpired lease of a coordinator on another host, if there is one.
    pub fn remote_lease(&self) -> Result<Option<Lease>, StoreError> {
        let folder = self.live_folder();
        for path in list_folder(&folder)? {
            // An unreadable lease was truncated by a power cut, so its coordinator is gone.
            if path
                .extension()
                .is_some_and(|extension| extension == EXTENSION)
                && let Ok(Some(lease)) = read_json::<Lease>(&path)
                && lease.host != hostname()
                && now() - lease.renewed_at < EXPIRY_SECONDS
                && lease.folder_inode == inode(&folder)?
            {
                return Ok(Some(lease));
            }
        }
        Ok(None)
    }

    /// Fails if another host is running a sweep in this store.
    pub fn check_no_remote_lease(&self) -> Result<(), StoreError> {
        match self.remote_lease()? {
            Some(lease) => Err(StoreError::InUse(lease.into())),
            None => Ok(()),
        }
    }
}
