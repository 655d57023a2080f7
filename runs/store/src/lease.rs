//! Which host runs sweeps in a store, for file systems whose locks stay on one host.

use std::fmt;
use std::path::Path;

use nix::unistd::{Uid, User, gethostname};
use serde::{Deserialize, Serialize};

use crate::files::entries;
use crate::submission::inode;
use crate::{Store, StoreError, SweepId, now, read_json, replace_json};

/// The extension of a session's lease.
pub(crate) const LEASE: &str = "lease";
/// A lease that has not been renewed for this many seconds has ended.
const TERM: f64 = 180.0;

/// The machine's name.
pub fn hostname() -> String {
    gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// A coordinator, as other hosts see it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    host: String,
    user: String,
    pid: u32,
    sweep: SweepId,
    /// The inode of the lease's folder. Nobody holds a copy of a store.
    folder: u64,
    at: f64,
}

impl Lease {
    /// This process, for a lease in `folder`.
    pub(crate) fn new(sweep: SweepId, folder: &Path) -> Result<Self, StoreError> {
        let (uid, pid) = (Uid::current(), std::process::id());
        let user = User::from_uid(uid).ok().flatten();
        Ok(Self {
            host: hostname(),
            user: user.map_or_else(|| uid.to_string(), |user| user.name),
            pid,
            sweep,
            folder: inode(folder)?,
            at: now(),
        })
    }

    pub(crate) fn renew(&self, path: &Path) -> Result<(), StoreError> {
        replace_json(
            path,
            &Self {
                at: now(),
                ..self.clone()
            },
        )
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sweep, ago) = (self.sweep.to_string(), (now() - self.at).max(0.0));
        write!(
            f,
            "{} on {} (process {}, sweep {sweep:.10}, last heard {ago:.0}s ago)",
            self.user, self.host, self.pid
        )
    }
}

impl Store {
    /// A coordinator on another host, if one has been heard of lately.
    pub fn remote_lease(&self) -> Result<Option<Lease>, StoreError> {
        let folder = self.live_folder();
        for path in entries(&folder)? {
            // What a power cut tore belongs to no living coordinator.
            if path.extension().is_some_and(|extension| extension == LEASE)
                && let Ok(Some(holder)) = read_json::<Lease>(&path)
                && holder.host != hostname()
                && now() - holder.at < TERM
                && holder.folder == inode(&folder)?
            {
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Fails if another host runs a sweep here.
    pub fn check_no_remote_lease(&self) -> Result<(), StoreError> {
        self.remote_lease()?
            .map_or(Ok(()), |holder| Err(StoreError::InUse(holder.into())))
    }
}
