//! What `sbatch` is told.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::Settings;

/// A job is told to save this many seconds before its time limit.
const WARNING_SECONDS: u64 = 120;
/// Under a shorter limit the warning, which may come a minute early, would take most of the time.
const SHORTEST_WARNED_MINUTES: u64 = 15;

/// Jobs that need the same, and so are submitted as one.
#[derive(Debug)]
pub struct Array<'a> {
    /// The user's wishes.
    pub settings: &'a Settings,
    /// A name that no other array has had.
    pub name: &'a str,
    /// The GPUs of each task.
    pub gpus: u32,
    /// What each task runs, with its folder as one more argument.
    pub command: &'a [&'a OsStr],
    /// The folder of each task.
    pub folders: Vec<PathBuf>,
    /// The file in that folder which takes the script's output.
    pub log: &'a str,
}

impl Array<'_> {
    /// The arguments of `sbatch`. They hold no path, since it would expand a `%` in one.
    pub(super) fn flags(&self) -> Vec<String> {
        let settings = self.settings;
        let for_cpu = settings.cpu_partition.as_ref().filter(|_| self.gpus == 0);
        let kind = settings.gpu_type.as_ref().map(|kind| format!("{kind}:"));
        let minutes = settings.time.map(|time| time.0);
        let warned = minutes.is_none_or(|minutes| minutes >= SHORTEST_WARNED_MINUTES);
        let last = self.folders.len().saturating_sub(1);
        let values = [
            ("job-name", Some(self.name.to_owned())),
            ("array", (last > 0).then(|| format!("0-{last}"))),
            (
                "partition",
                for_cpu.or(settings.partition.as_ref()).cloned(),
            ),
            ("account", settings.account.clone()),
            ("time", minutes.map(|minutes| minutes.to_string())),
            ("mem", settings.memory.clone()),
            ("cpus-per-task", Some(settings.cpus().to_string())),
            (
                "gres",
                (self.gpus > 0).then(|| format!("gpu:{}{}", kind.unwrap_or_default(), self.gpus)),
            ),
            (
                "signal",
                warned.then(|| format!("B:TERM@{WARNING_SECONDS}")),
            ),
        ];
        let fixed = [
            "--parsable",
            "--requeue",
            "--nodes=1",
            "--ntasks=1",
            "--output=/dev/null",
        ];
        let values = values
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        let extra = settings.flags.iter().map(|flag| flag.0.clone());
        fixed
            .map(String::from)
            .into_iter()
            .chain(values)
            .chain(extra)
            .collect()
    }

    /// The batch script. It ends in `exec`, so that Slurm's signals reach the command.
    pub(super) fn script(&self) -> Vec<u8> {
        let folders = words(self.folders.iter().map(|folder| folder.as_os_str()));
        let (log, setup) = (self.log, self.settings.setup.join("\n"));
        // A lone task may have inherited an index, from a job in which the sweep itself runs.
        let index = if self.folders.len() > 1 {
            "$SLURM_ARRAY_TASK_ID"
        } else {
            "0"
        };
        let middle = format!(
            ")\norch_folder=${{orch_folders[{index}]}}\nexec >>\"$orch_folder/{log}\" 2>&1 || exit\n\
             set -e\n{setup}\ncd \"$SLURM_SUBMIT_DIR\"\nexec "
        );
        let command = words(self.command.iter().copied());
        let start = b"#!/bin/bash\norch_folders=(";
        [
            start,
            &folders[..],
            middle.as_bytes(),
            &command,
            b" \"$orch_folder\"\n",
        ]
        .concat()
    }
}

/// The words, quoted so that a shell changes nothing.
fn words<'a>(words: impl Iterator<Item = &'a OsStr>) -> Vec<u8> {
    shlex::bytes::try_join(words.map(OsStr::as_bytes)).expect("no path holds a NUL")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn flags(settings: serde_json::Value, gpus: u32, tasks: usize) -> String {
        let array = Array {
            settings: &serde_json::from_value(settings).unwrap(),
            name: "orch-1",
            gpus,
            command: &[],
            folders: vec![PathBuf::new(); tasks],
            log: "log",
        };
        array.flags()[5..].join(" ")
    }

    #[test]
    fn settings_become_flags() {
        let settings = json!({
            "partition": "gpu", "cpu_partition": "cpu", "account": "lab", "time": "12:00:00",
            "gpu_type": "a100", "memory": "32G", "cpus": 8, "flags": ["--qos=high"],
        });
        assert_eq!(
            flags(settings.clone(), 2, 3),
            "--job-name=orch-1 --array=0-2 --partition=gpu --account=lab --time=720 --mem=32G \
             --cpus-per-task=8 --gres=gpu:a100:2 --signal=B:TERM@120 --qos=high"
        );
        assert!(flags(settings, 0, 1).starts_with("--job-name=orch-1 --partition=cpu "));
        assert_eq!(
            flags(json!({"time": 2}), 0, 1),
            "--job-name=orch-1 --time=2 --cpus-per-task=4"
        );
    }
}
