//! A project on the test cluster.

use std::ffi::OsString;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs, thread};

use crate::project::{Project, Running, eventually};

/// Names the `slurm.conf` of the test cluster. `SLURM_CONF` could be a real one's.
const CONFIG_VARIABLE: &str = "ORCH_TEST_SLURM";

/// A [`Project`] whose commands reach the test cluster.
pub struct Site {
    project: Project,
    config: OsString,
}

impl Deref for Site {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Site {
    /// `settings` go in `[slurm]`. Fails the test if there is no test cluster.
    pub fn new(project: Project, settings: &str) -> Self {
        let Some(config) = env::var_os(CONFIG_VARIABLE) else {
            panic!(
                "{CONFIG_VARIABLE} is not set: start a cluster with `tests/slurm/cluster start DIR`, and export what it prints"
            );
        };
        let site = Self { project, config };
        site.configure(settings);
        site
    }

    /// Replaces the `[slurm]` table.
    pub fn configure(&self, settings: &str) {
        self.write(
            "orch.toml",
            &format!("[slurm]\npoll_seconds = 1\ncpus = 1\n{settings}\n"),
        );
    }

    /// Simulates a file system whose locks stay on one host: on the node, `flock` does nothing.
    pub fn disable_locks_on_the_node(&self) {
        self.configure("setup = ['export LD_PRELOAD=./no-locks.so']");
        self.write("no-locks.c", "int flock(int file, int how) { return 0; }");
        let mut compiler = self.program("cc");
        compiler.args(["-shared", "-fPIC", "-o", "no-locks.so", "no-locks.c"]);
        self.spawn(&mut compiler).ends_with(0);
    }

    /// A program that sees the test cluster, and this project's [`Self::wrap`]s.
    pub fn on_cluster(&self, mut command: Command) -> Command {
        let path = env::var_os("PATH").unwrap();
        let path = [self.path("bin")]
            .into_iter()
            .chain(env::split_paths(&path));
        command
            .env("SLURM_CONF", &self.config)
            .env("PATH", env::join_paths(path).unwrap());
        command
    }

    pub fn orch(&self, arguments: &str) -> Running {
        self.spawn(&mut self.on_cluster(self.command(arguments)))
    }

    /// Sweeps `r.toml` on the cluster, without GPUs, since all tests share the cluster's two.
    pub fn sweep(&self) -> Running {
        self.orch("sweep r.toml --on slurm --devices cpu")
    }

    /// Runs one of Slurm's commands, and returns what it prints.
    #[track_caller]
    pub fn slurm(&self, words: &str) -> String {
        let mut words = words.split_whitespace();
        let mut command = self.on_cluster(self.program(words.next().unwrap()));
        self.spawn(command.args(words)).ends_with(0).stdout
    }

    /// The ids of this project's tasks in these states.
    pub fn tasks(&self, states: &str) -> Vec<String> {
        let here = self.path("").canonicalize().unwrap();
        let listing = self.slurm(&format!("squeue -h -r -t {states} -o %i|%Z"));
        let tasks = listing.lines().filter_map(|line| line.split_once('|'));
        tasks
            .filter(|(_, folder)| here.as_os_str() == *folder)
            .map(|(id, _)| id.to_owned())
            .collect()
    }

    /// The tasks that run or may yet run.
    pub fn alive(&self) -> Vec<String> {
        self.tasks("PD,R,CG")
    }

    #[track_caller]
    pub fn await_status(&self, text: &str) {
        eventually(&format!("status says `{text}`"), || {
            self.orch("status").end().stdout.contains(text)
        });
    }

    /// Puts a script in front of one of Slurm's commands. `real` in it runs the command itself.
    pub fn wrap(&self, program: &str, script: &str) {
        let name = format!("bin/{program}");
        let real = format!("real() {{ PATH=${{PATH#*:}} {program} \"$@\"; }}");
        self.write(&name, &format!("#!/bin/sh\n{real}\n{script}\n"));
        fs::set_permissions(self.path(&name), fs::Permissions::from_mode(0o755)).unwrap();
    }
}

impl Drop for Site {
    /// Cancels a failed test's jobs, so that they do not fill the cluster.
    fn drop(&mut self) {
        if thread::panicking() {
            self.orch("cancel --now").end();
        }
    }
}
