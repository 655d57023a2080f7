//! The results of `orch doctor`'s checks.

use std::fmt::Display;

use results::columns::grid;
use serde::Serialize;

use crate::exit::explain;

/// How a check turned out. A note matters only to some sweeps, and a problem would stop a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Note,
    Problem,
}

/// The result of one check.
#[derive(Debug, Serialize)]
struct Finding {
    /// What was checked, such as "GPU" or "store".
    check: &'static str,
    verdict: Verdict,
    message: String,
}

/// The findings of all checks, in the order in which they were made.
#[derive(Debug, Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, check: &'static str, verdict: Verdict, message: impl Display) {
        self.0.push(Finding {
            check,
            verdict,
            message: message.to_string(),
        });
    }

    /// Records that a check has passed.
    pub fn ok(&mut self, check: &'static str, message: impl Display) {
        self.add(check, Verdict::Ok, message);
    }

    /// Records that something is missing which only some sweeps need.
    pub fn note(&mut self, check: &'static str, message: impl Display) {
        self.add(check, Verdict::Note, message);
    }

    /// Records something that would stop a sweep. `orch doctor` then exits with 1.
    pub fn problem(&mut self, check: &'static str, message: impl Display) {
        self.add(check, Verdict::Problem, message);
    }

    /// Returns the value of `result`, or records its error as a problem.
    pub fn value_or_problem<T>(
        &mut self,
        check: &'static str,
        result: Result<T, impl Into<anyhow::Error>>,
    ) -> Option<T> {
        result
            .map_err(|error| self.problem(check, explain(&error.into())))
            .ok()
    }

    pub fn has_problem(&self) -> bool {
        self.0
            .iter()
            .any(|finding| finding.verdict == Verdict::Problem)
    }

    /// The findings as text columns. A message of several lines takes several rows.
    pub fn table(&self) -> String {
        let mut rows = Vec::new();
        for finding in &self.0 {
            let mut verdict = format!("{:?}", finding.verdict).to_lowercase();
            let mut check = finding.check.to_owned();
            for line in finding.message.lines() {
                rows.push(vec![
                    std::mem::take(&mut verdict),
                    std::mem::take(&mut check),
                    line.to_owned(),
                ]);
            }
        }
        grid(rows)
    }
}
