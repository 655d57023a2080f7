//! The arguments and the batch script of one `sbatch` call.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::Settings;
use super::flags::{Flag, is_gpu_resource};

/// A job is told to save this many seconds before its time limit.
const WARNING_SECONDS: u64 = 120;
/// Under a shorter limit the warning, which may come a minute early, would take most of the time.
const MIN_MINUTES_FOR_WARNING: u64 = 15;

/// What one task requests. Only jobs with equal resources can share an [`Array`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// The number of GPUs.
    pub gpus: u32,
    /// The job's own number of cores, which overrides the settings.
    pub cpus: Option<u32>,
    /// The job's own host memory in bytes, which overrides the settings.
    pub memory: Option<u64>,
}

/// A job array: jobs with equal resources that are submitted together.
#[derive(Debug)]
pub struct Array<'a> {
    /// The user's `[slurm]` table.
    pub settings: &'a Settings,
    /// A name that no other array has had.
    pub name: &'a str,
    /// What each task requests.
    pub resources: Resources,
    /// What each task runs, with its folder as one more argument.
    pub command: &'a [&'a OsStr],
    /// The folder of each task.
    pub folders: Vec<PathBuf>,
    /// The name of the file in a task's folder that takes the script's output.
    pub log_name: &'a str,
    /// The folder for [`Self::link_logs`]. Without one, what `slurmstepd` prints is dropped.
    pub link_folder: Option<&'a Path>,
}

impl Array<'_> {
    /// Makes a numbered link to each task's log, since one `--output` pattern must name them all.
    pub fn link_logs(&self) -> io::Result<()> {
        let Some(links) = self.link_folder else {
            return Ok(());
        };
        for (index, folder) in self.folders.iter().enumerate() {
            let link = links.join(format!("{}.{index}.log", self.name));
            symlink(folder.join(self.log_name), link)?;
        }
        Ok(())
    }

    /// The `--output` pattern for the links of [`Self::link_logs`]. No pattern can name a path with a backslash, which
    /// turns off the expansion of `%a`.
    fn output_pattern(&self) -> Option<String> {
        let links = self
            .link_folder?
            .to_str()
            .filter(|path| !path.contains('\\'))?;
        let index = if self.folders.len() > 1 { "%a" } else { "0" };
        let links = links.replace('%', "%%");
        Some(format!("{links}/{}.{index}.log", self.name))
    }

    /// The value of `--gres`: the user's resources and the job's GPUs. `sbatch` would take only
    /// the last of two such flags.
    fn gres(&self) -> Option<String> {
        let flags = self.settings.flags(self.resources.gpus);
        let given = flags.clone().filter(|flag| flag.name() == "gres");
        let mut items: Vec<String> = given
            .flat_map(|flag| flag.value().split(','))
            .filter(|item| self.resources.gpus > 0 || !is_gpu_resource(item))
            .map(str::to_owned)
            .collect();
        let has_gpus = items.iter().any(|item| is_gpu_resource(item))
            || flags.clone().any(|flag| flag.name().starts_with("gpus"));
        if self.resources.gpus > 0 && !has_gpus {
            items.push(match &self.settings.gpu_type {
                Some(kind) => format!("gpu:{kind}:{}", self.resources.gpus),
                None => format!("gpu:{}", self.resources.gpus),
            });
        }
        (!items.is_empty()).then(|| items.join(","))
    }

    /// The user's flags that apply to these tasks, without `--gres` and without the flags that the
    /// job's own resources override.
    fn user_flags(&self) -> impl Iterator<Item = &Flag> {
        let Resources { gpus, cpus, memory } = self.resources;
        self.settings.flags(gpus).filter(move |flag| {
            let is_overridden =
                cpus.is_some() && flag.sets_cpus() || memory.is_some() && flag.sets_memory();
            flag.name() != "gres" && (gpus > 0 || !flag.is_for_gpus()) && !is_overridden
        })
    }

    /// The arguments of `sbatch`.
    pub(super) fn arguments(&self) -> Vec<String> {
        let settings = self.settings;
        // `sbatch` refuses an amount for the whole job beside an amount for each GPU.
        let lacks = |name| self.user_flags().all(|flag| flag.name() != name);
        let memory = match self.resources.memory {
            // `--mem=0` would request all of a node's memory.
            Some(bytes) => Some(format!("{}M", bytes.div_ceil(1 << 20).max(1))),
            None => settings.memory.clone().filter(|_| lacks("mem-per-gpu")),
        };
        let cpus = lacks("cpus-per-gpu").then(|| settings.cpus(self.resources).to_string());
        let output = self
            .output_pattern()
            .unwrap_or_else(|| "/dev/null".to_owned());
        let partition = match &settings.cpu_partition {
            Some(partition) if self.resources.gpus == 0 => Some(partition.clone()),
            _ => settings.partition.clone(),
        };
        let minutes = settings.time.map(|time| time.0);
        let is_warned = minutes.is_none_or(|minutes| minutes >= MIN_MINUTES_FOR_WARNING);
        let last_index = self.folders.len().saturating_sub(1);
        let options = [
            ("output", Some(output)),
            ("job-name", Some(self.name.to_owned())),
            ("array", (last_index > 0).then(|| format!("0-{last_index}"))),
            ("partition", partition),
            ("account", settings.account.clone()),
            ("time", minutes.map(|minutes| minutes.to_string())),
            ("mem", memory),
            ("cpus-per-task", cpus),
            ("gres", self.gres()),
            (
                "signal",
                is_warned.then(|| format!("B:TERM@{WARNING_SECONDS}")),
            ),
        ];
        let fixed = [
            "--parsable",
            "--requeue",
            "--nodes=1",
            "--ntasks=1",
            "--open-mode=append",
        ];
        let mut arguments = Vec::from(fixed.map(String::from));
        for (name, value) in options {
            if let Some(value) = value {
                arguments.push(format!("--{name}={value}"));
            }
        }
        arguments.extend(self.user_flags().map(|flag| flag.0.clone()));
        arguments
    }

    /// The batch script. The script ends in `exec`, so that Slurm's signals reach the command.
    pub(super) fn script(&self) -> Vec<u8> {
        let folders = shell_quote(self.folders.iter().map(|folder| folder.as_os_str()));
        let log = self.log_name;
        let setup = self.settings.setup.join("\n");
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
        let command = shell_quote(self.command.iter().copied());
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

/// Joins words with spaces, quoted so that a shell expands nothing.
fn shell_quote<'a>(words: impl Iterator<Item = &'a OsStr>) -> Vec<u8> {
    shlex::bytes::try_join(words.map(OsStr::as_bytes)).expect("no path holds a NUL")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn flags(settings: serde_json::Value, gpus: u32, tasks: usize) -> String {
        let resources = Resources {
            gpus,
            ..Resources::default()
        };
        arguments(settings, resources, tasks)
    }

    fn arguments(settings: serde_json::Value, resources: Resources, tasks: usize) -> String {
        let array = Array {
            settings: &serde_json::from_value(settings).unwrap(),
            name: "orch-1",
            resources,
            command: &[],
            folders: vec![PathBuf::new(); tasks],
            log_name: "log",
            link_folder: None,
        };
        array.arguments()[6..].join(" ")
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
    fn a_jobs_own_cpus_and_memory_override_the_settings() {
        let resources = Resources {
            gpus: 1,
            cpus: Some(6),
            memory: Some((3 << 30) + 1),
        };
        for settings in [
            json!({"cpus": 2, "memory": "8G"}),
            json!({"flags": ["--cpus-per-task=2", "--mem=8G"]}),
            json!({"gpu_flags": ["--cpus-per-gpu=2", "--mem-per-gpu=8G"]}),
            json!({"flags": "--mem-per-cpu=1G"}),
        ] {
            assert_eq!(
                arguments(settings, resources, 1),
                "--job-name=orch-1 --mem=3073M --cpus-per-task=6 --gres=gpu:1 --signal=B:TERM@120"
            );
        }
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
