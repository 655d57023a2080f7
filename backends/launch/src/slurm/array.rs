//! What `sbatch` is told.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::Settings;
use super::flags::is_gpu_resource;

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
    /// The folder for [`Self::link_logs`]. Without one, what `slurmstepd` prints is dropped.
    pub links: Option<&'a Path>,
}

impl Array<'_> {
    /// Makes a numbered link to each task's log, since one `--output` pattern must name them all.
    pub fn link_logs(&self) -> io::Result<()> {
        let Some(links) = self.links else {
            return Ok(());
        };
        for (index, folder) in self.folders.iter().enumerate() {
            let link = links.join(format!("{}.{index}.log", self.name));
            symlink(folder.join(self.log), link)?;
        }
        Ok(())
    }

    /// The `--output` pattern for those links. No pattern can name a path with a backslash, which
    /// turns off the expansion of `%a`.
    fn output(&self) -> Option<String> {
        let links = self.links?.to_str().filter(|path| !path.contains('\\'))?;
        let index = if self.folders.len() > 1 { "%a" } else { "0" };
        let links = links.replace('%', "%%");
        Some(format!("{links}/{}.{index}.log", self.name))
    }

    /// The value of `--gres`: the user's resources and the job's GPUs. `sbatch` would take only
    /// the last of two such flags.
    fn gres(&self) -> Option<String> {
        let flags = self.settings.flags(self.gpus);
        let given = flags.clone().filter(|flag| flag.name() == "gres");
        let mut items: Vec<String> = given
            .flat_map(|flag| flag.value().split(','))
            .filter(|item| self.gpus > 0 || !is_gpu_resource(item))
            .map(str::to_owned)
            .collect();
        let has_gpus = items.iter().any(|item| is_gpu_resource(item))
            || flags.clone().any(|flag| flag.name().starts_with("gpus"));
        if self.gpus > 0 && !has_gpus {
            items.push(match &self.settings.gpu_type {
                Some(kind) => format!("gpu:{kind}:{}", self.gpus),
                None => format!("gpu:{}", self.gpus),
            });
        }
        (!items.is_empty()).then(|| items.join(","))
    }

    /// The arguments of `sbatch`.
    pub(super) fn flags(&self) -> Vec<String> {
        let settings = self.settings;
        let extra = settings
            .flags(self.gpus)
            .filter(|flag| flag.name() != "gres" && (self.gpus > 0 || !flag.is_for_gpus()));
        // `sbatch` refuses an amount for the whole job beside one for each GPU.
        let lacks = |name| extra.clone().all(|flag| flag.name() != name);
        let memory = settings.memory.clone().filter(|_| lacks("mem-per-gpu"));
        let cpus = lacks("cpus-per-gpu").then(|| settings.cpus(self.gpus).to_string());
        let output = self.output().unwrap_or_else(|| "/dev/null".to_owned());
        let for_cpu = settings.cpu_partition.as_ref().filter(|_| self.gpus == 0);
        let minutes = settings.time.map(|time| time.0);
        let warned = minutes.is_none_or(|minutes| minutes >= SHORTEST_WARNED_MINUTES);
        let last = self.folders.len().saturating_sub(1);
        let values = [
            ("output", Some(output)),
            ("job-name", Some(self.name.to_owned())),
            ("array", (last > 0).then(|| format!("0-{last}"))),
            (
                "partition",
                for_cpu.or(settings.partition.as_ref()).cloned(),
            ),
            ("account", settings.account.clone()),
            ("time", minutes.map(|minutes| minutes.to_string())),
            ("mem", memory),
            ("cpus-per-task", cpus),
            ("gres", self.gres()),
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
            "--open-mode=append",
        ];
        let values = values
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        fixed
            .map(String::from)
            .into_iter()
            .chain(values)
            .chain(extra.map(|flag| flag.0.clone()))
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
            links: None,
        };
        array.flags()[6..].join(" ")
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

    #[test]
    fn flags_about_gpus_reach_only_jobs_with_gpus() {
        let settings = json!({
            "memory": "8G", "gpu_flags": "--qos=gpu", "cpu_flags": "--qos=cpu",
            "flags": ["--mem-per-gpu=2G", "--cpus-per-gpu=3", "--gres=tmp:9"],
        });
        assert_eq!(
            flags(settings.clone(), 2, 1),
            "--job-name=orch-1 --gres=tmp:9,gpu:2 --signal=B:TERM@120 --mem-per-gpu=2G \
             --cpus-per-gpu=3 --qos=gpu"
        );
        assert_eq!(
            flags(settings, 0, 1),
            "--job-name=orch-1 --mem=8G --cpus-per-task=4 --gres=tmp:9 --signal=B:TERM@120 --qos=cpu"
        );
        for (request, wanted) in [("--gres=gpu:big:1", 1), ("--gpus-per-node=big:1", 0)] {
            let settings = json!({"flags": request});
            let with_gpu = flags(settings.clone(), 1, 1);
            assert!(with_gpu.contains(request), "{with_gpu}");
            assert_eq!(with_gpu.matches("gpu:").count(), wanted, "{with_gpu}");
            assert!(!flags(settings, 0, 1).contains("gpu"));
        }
    }
}
