//! Finds the process that holds a file lock.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::Pid;

/// The process that holds the exclusive lock on a file or folder. `None` if there is none, if it
/// belongs to another user or host, or if the kernel does not list locks.
pub fn lock_holder(path: &Path) -> Option<Pid> {
    let locked = path.metadata().ok()?;
    let locks = fs::read_to_string("/proc/locks").ok()?;
    let candidates = locks.lines().filter_map(parse_exclusive_lock);
    // The device in `/proc/locks` is not the one that `stat` gives on btrfs or overlayfs, so the
    // candidate's open files decide.
    candidates
        .filter(|&(_, inode)| inode == locked.ino())
        .map(|(pid, _)| pid)
        .find(|&pid| has_open(pid, &locked))
}

/// The holder and the inode in a line such as `1: FLOCK ADVISORY WRITE 6236 fe:00:5693904 0 EOF`.
fn parse_exclusive_lock(line: &str) -> Option<(Pid, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, _, _, "WRITE", pid, file, ..] = fields[..] else {
        return None;
    };
    let inode = file.rsplit(':').next()?.parse().ok()?;
    Some((Pid::from_raw(pid.parse().ok()?), inode))
}

fn has_open(pid: Pid, file: &fs::Metadata) -> bool {
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else {
        return false;
    };
    descriptors
        .flatten()
        .filter_map(|descriptor| descriptor.path().metadata().ok())
        .any(|open| open.dev() == file.dev() && open.ino() == file.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exclusive_lock_has_a_holder() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(lock_holder(file.path()), None);
        file.as_file().lock_shared().unwrap();
        assert_eq!(lock_holder(file.path()), None);
        file.as_file().lock().unwrap();
        assert_eq!(lock_holder(file.path()), Some(Pid::this()));
    }
}
