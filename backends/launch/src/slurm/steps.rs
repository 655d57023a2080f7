//! Signals the tasks of a job step. Sending SIGTERM to their `srun` would kill them at once.

use std::env;
use std::time::Duration;

use nix::unistd::{Pid, gethostname};

use super::Client;

/// The runner cannot kill its job while it waits for Slurm, so that wait is kept short.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Sends SIGTERM to the tasks that these `srun` processes have started. Returns the `srun`
/// processes whose tasks were signalled. A step that still waits for its resources has no tasks.
pub(crate) fn terminate_steps(sruns: &[Pid]) -> Vec<Pid> {
    let client = Client::new(TIMEOUT);
    let job = env::var("SLURM_JOB_ID").ok();
    let mut arguments = vec!["--oneliner", "show", "step"];
    arguments.extend(job.as_deref());
    let listing = client.run("scontrol", &arguments).unwrap_or_default();
    let host = gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    let steps = listing.lines().filter_map(|line| parse_step(line, &host));
    steps
        .filter(|(_, srun)| sruns.contains(srun))
        .filter(|(id, _)| client.run("scancel", &["--signal=TERM", id]).is_ok())
        .map(|(_, srun)| srun)
        .collect()
}

/// The id of the step in a line of `scontrol show step`, and the pid of its `srun`, if that runs on `host`.
fn parse_step<'a>(line: &'a str, host: &str) -> Option<(&'a str, Pid)> {
    let id = line.strip_prefix("StepId=")?.split(' ').next()?;
    let (_, srun) = line.rsplit_once(" SrunHost:Pid=")?;
    let (srun_host, pid) = srun.split(' ').next()?.rsplit_once(':')?;
    // Either name may have a domain.
    let is_here = srun_host.split('.').next() == host.split('.').next();
    is_here.then_some((id, Pid::from_raw(pid.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_matched_by_the_host_of_its_srun() {
        let line =
            "StepId=7_2.0 UserId=0 Name=my prog Dist=Cyclic SrunHost:Pid=n1:451 TresPerNode=x";
        let found = Some(("7_2.0", Pid::from_raw(451)));
        assert_eq!(parse_step(line, "n1.example.org"), found);
        assert_eq!(parse_step(line, "n2"), None);
    }
}
