//! A running task's sign of life, for login hosts that neither its lock nor `squeue` reaches.

use std::time::Duration;
use std::{process, thread};

use launch::Mark;
use store::JobFolder;

use crate::exit::Exit;

const INTERVAL: Duration = Duration::from_secs(3);
/// A job has ended once `squeue` has lacked it for this long, with no heartbeat in that time.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Writes the job's heartbeat until this process ends. If the job is taken back from the array
/// `name` meanwhile, another task may get its checkpoints, so this kills the processes of `mark`
/// and exits.
pub fn start(job: JobFolder, name: String, mark: Mark) {
    thread::spawn(move || {
        let mut was_withdrawn = false;
        loop {
            thread::sleep(INTERVAL);
            let is_withdrawn = matches!(job.awaits(&name), Ok(false)) && !job.is_done();
            // On a network file system, a file that is being replaced can seem absent once.
            if is_withdrawn && was_withdrawn {
                eprintln!("the job is no longer meant for {name}, so its processes are killed");
                let _ = mark.kill_all(launch::PATIENCE);
                process::exit(Exit::Failed as i32);
            }
            was_withdrawn = is_withdrawn;
            // A write that fails must not end a job that `squeue` still lists.
            let _ = job.write_heartbeat();
        }
    });
}
