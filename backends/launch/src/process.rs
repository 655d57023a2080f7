//! The process table, as `/proc` shows it.

use std::path::PathBuf;
use std::{fs, io};

use nix::unistd::Pid;

/// Every process that this process can see.
pub(crate) fn all() -> io::Result<impl Iterator<Item = Pid>> {
    let names = fs::read_dir("/proc")?.flatten();
    Ok(names.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw)))
}

/// The value of one of these variables in the environment with which a process was started.
pub(crate) fn variable(pid: Pid, names: &[&str]) -> Option<String> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    environment.split(|&byte| byte == 0).find_map(|entry| {
        let (name, value) = str::from_utf8(entry).ok()?.split_once('=')?;
        names.contains(&name).then(|| value.to_owned())
    })
}

/// The files that a process has open for writing.
pub(crate) fn files_open_for_writing(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter();
    descriptors.flatten().flatten().filter_map(|link| {
        // The link's own permissions show the mode in which the file was opened.
        let is_writable = !link.metadata().ok()?.permissions().readonly();
        fs::read_link(link.path()).ok().filter(|_| is_writable)
    })
}

/// Selected fields of `/proc/PID/stat`.
pub(crate) struct Stat {
    /// The command name: the start of the program's file name, unless the process has changed it.
    pub(crate) name: String,
    pub(crate) parent: Pid,
    pub(crate) group: Pid,
    /// Whether the process has released its memory and files, and only waits to be reaped.
    pub(crate) is_zombie: bool,
}

/// Reads the status of a process. `None` if the process no longer exists.
pub(crate) fn stat(pid: Pid) -> Option<Stat> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // The name in brackets is the process's own choice, and may hold spaces and brackets.
    let (name, fields) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<&str> = fields.split_whitespace().collect();
    let state = fields.first()?;
    let threads = fields.get(17)?;
    Some(Stat {
        name: name.to_owned(),
        parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
        group: Pid::from_raw(fields.get(2)?.parse().ok()?),
        // A process whose first thread has ended reads as a zombie while the others still run.
        is_zombie: matches!(*state, "Z" | "X") && matches!(*threads, "0" | "1"),
    })
}
