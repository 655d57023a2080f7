//! A running task's heartbeat, for login hosts that see neither its lock nor its entry in `squeue`.

use std::time::Duration;
use std::{process, thread};

use launch::ProcessTag;
use store::JobFolder;

use crate::exit::Exit;

const INTERVAL: Duration = Duration::from_secs(3);
/// A job has ended once `squeue` has not listed it for this long, with no heartbeat in that time.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Writes the job's heartbeat until this process ends.
///
/// If the submission to `array_name` is withdrawn meanwhile, another task may get the job's
/// checkpoints. This then kills the processes with `tag`, and exits.
pub fn start(folder: JobFolder, array_name: String, tag: ProcessTag) {
    thread::spawn(move || {
        let mut was_withdrawn = false;
        loop {
            thread::sleep(INTERVAL);
            let is_withdrawn =
                matches!(folder.is_submitted_as(&array_name), Ok(false)) && !folder.is_done();
            // On a network file system, a file that is being replaced can seem absent once.
            if is_withdrawn && was_withdrawn {
                tracing::warn!(
                    "the job is no longer meant for {array_name}, so its processes are killed"
                );
                let _ = tag.kill_all(launch::KILL_TIMEOUT);
                process::exit(Exit::Failed as i32);
            }
            was_withdrawn = is_withdrawn;
            // A write that fails must not end a job that `squeue` still lists.
            let _ = folder.write_heartbeat();
        }
    });
}
