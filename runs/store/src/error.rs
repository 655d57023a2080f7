//! The store's error type.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use diagnostic::Diagnostic;

use crate::{FORMAT, Lease};

/// Why the store could not be read or written.
#[derive(Debug)]
pub enum StoreError {
    /// A file system operation failed.
    Io {
        /// The operation as a verb, such as "write".
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    /// The file system does not support `flock`.
    NoFlock { path: PathBuf, cause: io::Error },
    /// One of the store's JSON files cannot be parsed, or fails its checksum.
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    /// An output file of a finished job is missing, or fails its checksum.
    DamagedOutput {
        path: PathBuf,
        /// What has happened to the file, such as "has been deleted".
        change: &'static str,
        job_folder: PathBuf,
    },
    /// The store was written by a newer release of orch.
    NewerFormat { root: PathBuf, format: u64 },
    /// The folder is not a store, but has subfolders that a store would overwrite or delete.
    NotAStore { root: PathBuf },
    /// Another host is running a sweep in the store.
    InUse(Box<Lease>),
    /// Too little disk space is left to start a job.
    DiskFull { root: PathBuf, free_bytes: u64 },
}

impl StoreError {
    /// Whether the error is caused by a full disk or an exhausted quota.
    pub fn is_full_disk(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Io { cause, .. } => matches!(cause.kind(), StorageFull | QuotaExceeded),
            other => matches!(other, Self::DiskFull { .. }),
        }
    }

    /// Whether this process must not use the store at all, so that the user should choose another.
    pub fn is_wrong_store(&self) -> bool {
        matches!(
            self,
            Self::NewerFormat { .. } | Self::NotAStore { .. } | Self::InUse(_)
        )
    }

    /// The error for a failed `flock` call on `path`.
    pub(crate) fn lock(path: &Path, cause: io::Error) -> Self {
        let path = path.into();
        if cause.kind() == io::ErrorKind::Unsupported
            || cause.raw_os_error() == Some(nix::libc::ENOLCK)
        {
            return Self::NoFlock { path, cause };
        }
        Self::Io {
            action: "lock",
            path,
            cause,
        }
    }

    /// The error's message, with a hint if there is a remedy.
    fn diagnostic(&self) -> Diagnostic {
        match self {
            Self::Io {
                action,
                path,
                cause,
            } => Diagnostic::new(format!("cannot {action} {}: {cause}", path.display())),
            Self::NoFlock { path, cause } => Diagnostic::new(format!(
                "cannot lock {}: {cause}; the store needs a file system with flock",
                path.display()
            ))
            .hint(
                "choose a --store on another file system, \
                 or ask for Lustre's `flock` mount option or NFS's lock service",
            ),
            Self::Damaged { path, cause } => {
                Diagnostic::new(format!("{} is damaged: {cause}", path.display()))
                    .hint("delete it, and run the sweep again")
            }
            Self::DamagedOutput {
                path,
                change,
                job_folder,
            } => Diagnostic::new(format!(
                "{} {change} since its job finished",
                path.display()
            ))
            .hint(format!(
                "restore it, or delete {} and run the sweep again",
                job_folder.display()
            )),
            Self::NewerFormat { root, format } => Diagnostic::new(format!(
                "the store {} has format {format}, from a newer release; \
                 this orch reads format {FORMAT}",
                root.display()
            ))
            .hint("upgrade orch, or choose another --store"),
            Self::NotAStore { root } => Diagnostic::new(format!(
                "{} is not a store: it has an `index` or a `live`, but no format.json",
                root.display()
            ))
            .hint("choose another --store"),
            Self::InUse(lease) => Diagnostic::new(format!("the store is in use by {lease}"))
                .hint("run this on that host, or wait until it has been silent for three minutes"),
            Self::DiskFull { root, free_bytes } => Diagnostic::new(format!(
                "the disk of {} is full ({free_bytes} bytes are free)",
                root.display()
            )),
        }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.diagnostic().fmt(f)
    }
}

impl std::error::Error for StoreError {}

/// Adds the operation and the path to an I/O error.
pub trait IoContext<T> {
    /// Converts an error to [`StoreError::Io`], which reads "cannot `action` `path`: cause".
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, StoreError>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::Io {
            action,
            path: path.into(),
            cause,
        })
    }
}
