//! The arguments of `sbatch` that a user adds.

/// An extra argument of `sbatch`, such as `--qos=high`.
#[derive(Clone, Debug)]
pub(super) struct Flag(pub String);

impl TryFrom<String> for Flag {
    type Error = String;

    fn try_from(flag: String) -> Result<Self, String> {
        // With any of these, orch could not find its tasks or their output again.
        const RESERVED: [&str; 14] = [
            "array",
            "chdir",
            "clusters",
            "error",
            "help",
            "job-name",
            "open-mode",
            "output",
            "quiet",
            "signal",
            "test-only",
            "usage",
            "wait",
            "wrap",
        ];
        let name = flag
            .strip_prefix("--")
            .and_then(|rest| rest.split('=').next());
        match name.filter(|name| !name.is_empty() && !name.contains(' ')) {
            None => Err(format!(
                "write `{flag}` as one long flag, such as `--qos=high`"
            )),
            // orch passes this value itself.
            Some(_) if flag == "--open-mode=append" => Ok(Self(flag)),
            // sbatch takes any unambiguous prefix of a flag.
            Some(name) if RESERVED.iter().any(|reserved| reserved.starts_with(name)) => {
                Err(format!("orch cannot work with `--{name}`"))
            }
            Some(_) => Ok(Self(flag)),
        }
    }
}

impl Flag {
    /// The flag's name without dashes, and its value, which is empty if it has none.
    fn split(&self) -> (&str, &str) {
        let flag = self.0.trim_start_matches('-');
        flag.split_once('=').unwrap_or((flag, ""))
    }

    pub fn name(&self) -> &str {
        self.split().0
    }

    pub fn value(&self) -> &str {
        self.split().1
    }

    /// Whether the flag sets the number of cores.
    pub fn sets_cpus(&self) -> bool {
        matches!(self.name(), "cpus-per-task" | "cpus-per-gpu")
    }

    /// Whether the flag sets the amount of host memory.
    pub fn sets_memory(&self) -> bool {
        matches!(self.name(), "mem" | "mem-per-cpu" | "mem-per-gpu")
    }

    /// Whether the flag requests GPUs, or is valid only for a job that has some.
    pub fn is_for_gpus(&self) -> bool {
        is_for_gpus(self.name(), self.value())
    }
}

fn is_for_gpus(name: &str, value: &str) -> bool {
    let takes_resources = name == "gres" || name.starts_with("tres");
    name.contains("gpu") || takes_resources && value.split(',').any(is_gpu_resource)
}

/// Whether an item of `--gres` or `--tres-per-task`, such as `gpu:a100:2`, is a GPU.
pub(super) fn is_gpu_resource(item: &str) -> bool {
    item.split([':', '/', '=']).any(|word| word == "gpu")
}

/// Whether this is a variable such as `SBATCH_MEM_PER_GPU`, which stands for a flag about GPUs.
pub(super) fn is_gpu_variable(name: &str, value: &str) -> bool {
    name.strip_prefix("SBATCH_")
        .is_some_and(|name| is_for_gpus(&name.to_lowercase(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_one_argument_that_leaves_the_array_alone() {
        let is_accepted = |flag: &str| Flag::try_from(flag.to_owned()).is_ok();
        assert!(["--qos=high", "--exclusive", "--comment=a b"].map(is_accepted) == [true; 3]);
        assert!(["--qos high", "-q", "--", "--job-name=x"].map(is_accepted) == [false; 4]);
        assert!(is_accepted("--open-mode=append") && !is_accepted("--open-mode=truncate"));
    }
}
