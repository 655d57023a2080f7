//! Identifies the processes of a job, even after their runner has died.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fmt, io, ptr, str::FromStr, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::process;

/// The top bits of every tag, so that an ordinary `RLIMIT_LOCKS` is never mistaken for a tag.
const PREFIX: u64 = 0x4f52 << RANDOM_BITS;
const RANDOM_BITS: u32 = 48;

/// How long to wait for killed processes to exit. Freeing GPU memory can take seconds.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(60);

/// A random number that all processes of one attempt carry.
///
/// The tag is stored as the soft `RLIMIT_LOCKS`, which every descendant inherits and which Linux has
/// not enforced since 2.4. The alternatives are less reliable: `setsid` leaves a process group,
/// `env -i` or a new process title drops an environment variable, and a recorded pid is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProcessTag(u64);

impl ProcessTag {
    /// A tag that no process has yet.
    pub fn random() -> Self {
        let bits = RandomState::new().hash_one(std::process::id());
        Self(PREFIX | bits >> (u64::BITS - RANDOM_BITS))
    }

    fn from_limit(limit: u64) -> Option<Self> {
        (limit >> RANDOM_BITS == PREFIX >> RANDOM_BITS).then_some(Self(limit))
    }

    /// Tags the calling process. This makes only system calls, so it may run between fork and exec.
    ///
    /// Under a lowered hard limit, or in a sandbox such as gVisor that refuses to set this limit,
    /// the job stays untagged, and only its supervisor can find its processes.
    pub(crate) fn apply_to_self(self) {
        let _ = getrlimit(Resource::RLIMIT_LOCKS)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_LOCKS, self.0, hard));
    }

    /// The tag of a process, if it has one and belongs to this user.
    pub(crate) fn of(pid: Pid) -> Option<Self> {
        let mut limit = libc::rlimit64 {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: no new limit is passed, and `limit` outlives the call.
        let status =
            unsafe { libc::prlimit64(pid.as_raw(), libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
        if status != 0 {
            return None;
        }
        Self::from_limit(limit.rlim_cur)
    }

    fn processes(self) -> io::Result<impl Iterator<Item = Pid>> {
        Ok(process::all()?.filter(move |pid| Self::of(*pid) == Some(self)))
    }

    /// Whether any process that has not exited carries this tag.
    pub fn has_processes(self) -> bool {
        self.processes().is_ok_and(|mut pids| pids.any(is_alive))
    }

    /// The files that processes with this tag have open for writing, sorted.
    pub fn files_open_for_writing(self) -> io::Result<Vec<PathBuf>> {
        let files = self.processes()?.flat_map(process::files_open_for_writing);
        Ok(Vec::from_iter(BTreeSet::from_iter(files)))
    }

    /// The number of ranks, if a launcher such as `torchrun` or `mpirun` has started a process with
    /// this tag as one of several.
    pub fn world_size(self) -> Option<usize> {
        let tagged = self.processes().ok()?;
        let names = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"];
        let sizes = tagged.filter_map(|pid| process::variable(pid, &names)?.parse().ok());
        sizes.max().filter(|&size| size > 1)
    }

    /// Kills every process that carries this tag, and waits until they are gone.
    pub fn kill_all(self, timeout: Duration) -> io::Result<()> {
        let deadline = Instant::now() + timeout;
        // One empty pass is no proof: a process may fork and exit while the table is being read.
        let mut empty_passes = 0;
        while empty_passes < 2 {
            match self.kill_once()? {
                None => empty_passes += 1,
                Some(pid) if Instant::now() > deadline => {
                    return Err(io::Error::other(format!(
                        "process {pid} of an earlier job is still running, although it was killed"
                    )));
                }
                Some(_) => {
                    empty_passes = 0;
                    thread::sleep(Duration::from_millis(2));
                }
            }
        }
        Ok(())
    }

    /// Sends SIGKILL to every process with this tag. Returns one of them, if there was any.
    fn kill_once(self) -> io::Result<Option<Pid>> {
        let killed = self
            .processes()?
            .filter(|&pid| is_alive(pid))
            .filter(|pid| kill(*pid, Signal::SIGKILL).is_ok());
        Ok(killed.max())
    }
}

fn is_alive(pid: Pid) -> bool {
    process::stat(pid).is_some_and(|stat| !stat.is_zombie)
}

impl fmt::Display for ProcessTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for ProcessTag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tag = u64::from_str_radix(text, 16)
            .ok()
            .and_then(Self::from_limit);
        tag.ok_or_else(|| format!("`{text}` is not a process tag"))
    }
}

impl TryFrom<String> for ProcessTag {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ProcessTag> for String {
    fn from(tag: ProcessTag) -> Self {
        tag.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_round_trips_through_text() {
        let tag = ProcessTag::random();
        assert_eq!(tag.to_string().parse(), Ok(tag));
        assert_ne!(tag, ProcessTag::random());
    }

    #[test]
    fn an_ordinary_limit_is_not_a_tag() {
        for limit in [0, 1024, u64::MAX, i64::MAX as u64] {
            assert!(format!("{limit:016x}").parse::<ProcessTag>().is_err());
        }
    }
}
