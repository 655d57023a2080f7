//! What can go wrong with a store.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT;

/// Why the store could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The file system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// A verb, such as "write".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file system has no `flock`.
    #[error(
        "cannot lock {}: {cause}; the store needs a file system with flock\n\
         (hint: choose a --store on another file system, or ask for Lustre's `flock` mount option or NFS's lock service)",
        path.display()
    )]
    NoFlock {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file does not hold what we wrote.
    #[error("{} is damaged: {cause}\n(hint: delete it, and run the sweep again)", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: serde_json::Error,
    },
    /// A file of a finished job's output is not what the job wrote.
    #[error(
        "{} {what} since its job finished\n\
         (hint: restore it, or delete {} and run the sweep again)",
        path.display(),
        job.display()
    )]
    DamagedOutput {
        /// The file.
        path: PathBuf,
        /// What has happened to it, such as "has been deleted".
        what: &'static str,
        /// The job's folder.
        job: PathBuf,
    },
    /// A later release made the store.
    #[error(
        "the store {} has format {found}, from a newer release; this orch reads format {FORMAT}\n\
         (hint: upgrade orch, or choose another --store)",
        path.display()
    )]
    Newer {
        /// The store.
        path: PathBuf,
        /// Its format.
        found: u64,
    },
    /// The folder is someone's own, and has names that a store uses.
    #[error("{} is not a store: it has an `index` or a `live`, but no format.json\n(hint: choose another --store)", path.display())]
    Foreign {
        /// The folder.
        path: PathBuf,
    },
    /// Another host runs a sweep in it.
    #[error(
        "the store is in use by {0}\n(hint: run this on that host, or wait until it has been silent for three minutes)"
    )]
    InUse(Box<crate::Lease>),
    /// Too little room is left to start anything.
    #[error("the disk of {} is full ({free} bytes are free)", path.display())]
    Full {
        /// The store.
        path: PathBuf,
        /// The bytes that are left.
        free: u64,
    },
}

impl StoreError {
    /// Whether freeing space would mend it.
    pub fn is_full_disk(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Io { cause, .. } => matches!(cause.kind(), StorageFull | QuotaExceeded),
            other => matches!(other, Self::Full { .. }),
        }
    }
}

/// Names the action and the file in an I/O error.
pub trait IoContext<T> {
    /// Fails with "cannot `action` `path`".
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, StoreError>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| {
            let path = path.into();
            let is_unsupported = cause.kind() == io::ErrorKind::Unsupported
                || cause.raw_os_error() == Some(nix::libc::ENOLCK);
            if is_unsupported && matches!(action, "lock" | "claim") {
                return StoreError::NoFlock { path, cause };
            }
            StoreError::Io {
                action,
                path,
                cause,
            }
        })
    }
}
