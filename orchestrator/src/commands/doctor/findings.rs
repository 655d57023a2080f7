//! What the checks have found.

use results::columns::grid;
use serde::Serialize;

use crate::exit::explain;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Note,
    Problem,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    message: String,
}

/// In the order in which they were made.
#[derive(Debug, Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, check: &'static str, verdict: Verdict, message: String) {
        self.0.push(Finding {
            check,
            verdict,
            message,
        });
    }

    pub fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.add(check, Verdict::Ok, message.into());
    }

    /// Something is amiss that not every sweep needs.
    pub fn note(&mut self, check: &'static str, message: impl Into<String>) {
        self.add(check, Verdict::Note, message.into());
    }

    pub fn problem(&mut self, check: &'static str, message: impl Into<String>) {
        self.add(check, Verdict::Problem, message.into());
    }

    /// An error is a problem.
    pub fn judge<T>(
        &mut self,
        check: &'static str,
        result: Result<T, impl Into<anyhow::Error>>,
    ) -> Option<T> {
        let blame = |error: anyhow::Error| self.problem(check, explain(&error));
        result.map_err(Into::into).map_err(blame).ok()
    }

    pub fn has_problem(&self) -> bool {
        (self.0.iter()).any(|finding| finding.verdict == Verdict::Problem)
    }

    /// A row for each line of each message.
    pub fn table(&self) -> String {
        grid(self.0.iter().flat_map(|finding| {
            let verdict = format!("{:?}", finding.verdict).to_lowercase();
            let mut head = [verdict, finding.check.to_owned()];
            finding.message.lines().map(move |line| {
                let [verdict, check] = std::mem::take(&mut head);
                vec![verdict, check, line.to_owned()]
            })
        }))
    }
}
