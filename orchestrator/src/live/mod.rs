//! Shows a running sweep on stderr: as a live view on a terminal, and as plain lines elsewhere.

mod stderr;
mod view;

use engine::scheduler::{SweepProgress, WaitReason};

use crate::output::duration;
pub use stderr::{BackgroundStderr, LogWriter, say};
pub use view::LiveView;

/// What the sweep waits for, if none of its jobs is running.
fn stall_reason(progress: &SweepProgress) -> Option<WaitReason> {
    if progress.running > 0 {
        return None;
    }
    let mut reasons = progress.waiting.iter().map(|(reason, _)| *reason);
    reasons.find(|reason| *reason != WaitReason::Dependency)
}

/// Such as "4/12 jobs done, 2 running, about 41m 10s left".
pub fn summary(progress: &SweepProgress) -> String {
    let mut text = format!("{}/{} jobs done", progress.done, progress.total());
    for (count, word) in [
        (progress.running, "running"),
        (progress.failed, "failed"),
        (progress.blocked, "blocked"),
    ] {
        if count > 0 {
            text += &format!(", {count} {word}");
        }
    }
    if let Some(reason) = stall_reason(progress) {
        text += &format!(", waiting {}", reason.description());
    }
    if let Some(seconds) = progress.seconds_left {
        text += &format!(", about {} left", duration(seconds));
    }
    text
}
