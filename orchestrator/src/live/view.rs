//! The live view: a sweep's progress and a row for each running job, redrawn in place.

use std::io::{self, Write};

use console::{Term, measure_text_width, truncate_str};
use engine::coordinator::{GpuReport, JobProgress, SweepReport};
use engine::executor::slurm::describe_pending;
use engine::scheduler::{GpuState, SweepProgress};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use launch::MemoryRequest;
use results::Metric;
use results::columns::{column_widths, grid, total_width};

use super::summary;
use crate::output::{clean, duration, size};

const BAR_WIDTH: usize = 12;
const HEADINGS: [&str; 7] = ["", "job", "epoch", "loss", "best", "memory", "left"];
/// The column of the jobs' titles, which gets the width that the other columns leave.
const TITLE_COLUMN: usize = 1;
const MIN_TITLE_WIDTH: usize = 12;
/// The lines of the screen that are left for the summary, the headings and the prompt.
const RESERVED_LINES: usize = 5;

/// A cell for each of [`HEADINGS`].
type Row = [Option<String>; HEADINGS.len()];

/// The bottom lines of the terminal. They are cleared when the view is dropped.
pub struct LiveView {
    terminal: Term,
    /// A progress bar whose message is the whole view.
    lines: ProgressBar,
}

impl LiveView {
    /// `None` unless stderr is a terminal on which lines can be redrawn.
    pub fn open() -> Option<Self> {
        let terminal = Term::stderr();
        let target = ProgressDrawTarget::term(terminal.clone(), 20);
        let lines = ProgressBar::with_draw_target(None, target)
            .with_style(ProgressStyle::with_template("{msg}").ok()?)
            .with_finish(ProgressFinish::AndClear);
        (!lines.is_hidden()).then_some(Self { terminal, lines })
    }

    /// Replaces the view's content.
    pub fn draw(&self, report: &SweepReport) {
        let (height, width) = self.terminal.size();
        self.lines
            .set_message(render(report, width.into(), height.into()));
        return_cursor();
    }

    /// Prints whole lines above the view.
    pub(super) fn print(&self, text: &str) {
        if self.lines.message().is_empty() {
            let _ = io::stderr().write_all(text.as_bytes());
        } else if !text.is_empty() {
            self.lines.println(text.trim_end());
            return_cursor();
        }
    }
}

/// Moves the cursor from the right edge, where indicatif leaves it. There the echo of a Ctrl-C would
/// start a new line, and the next drawing would leave the view's first line behind.
fn return_cursor() {
    let _ = io::stderr().write_all(b"\r");
}

/// The view's text for a screen of this size.
fn render(report: &SweepReport, width: usize, height: usize) -> String {
    let progress = SweepProgress {
        seconds_left: report.seconds_left(),
        ..report.progress.clone()
    };
    let bar = "=".repeat(BAR_WIDTH * progress.done / progress.total().max(1));
    let mut text = format!("[{bar:BAR_WIDTH$}] {}\n", summary(&progress));
    text += &clean(&describe_pending(&report.slurm));

    let mut rows = rows(report);
    let max_rows = height
        .saturating_sub(RESERVED_LINES + report.slurm.len())
        .max(1);
    let hidden = rows.len().saturating_sub(max_rows);
    rows.truncate(max_rows);
    if !rows.is_empty() {
        text += &table(&rows, width);
    }
    if hidden > 0 {
        text += &format!("and {hidden} more");
    }
    let lines: Vec<_> = text
        .lines()
        .map(|line| truncate_str(line, width, "…"))
        .collect();
    lines.join("\n")
}

/// A row for each running job and each GPU without one, sorted by GPU. Jobs on the CPU come last.
fn rows(report: &SweepReport) -> Vec<Row> {
    let mut rows = Vec::new();
    for job in &report.jobs {
        rows.push((job.gpus.first().copied().unwrap_or(u32::MAX), job_row(job)));
    }
    for entry in &report.gpus {
        let has_job = report
            .jobs
            .iter()
            .any(|job| job.gpus.contains(&entry.gpu.index));
        if !has_job && entry.state != GpuState::Removed {
            rows.push((entry.gpu.index, idle_gpu_row(entry)));
        }
    }
    rows.sort_by_key(|(gpu, _)| *gpu);
    rows.into_iter().map(|(_, row)| row).collect()
}

/// A running job's row: device, title, epoch, loss, best score, memory and time left.
fn job_row(job: &JobProgress) -> Row {
    let gpus: Vec<_> = job.gpus.iter().map(u32::to_string).collect();
    let device = if gpus.is_empty() {
        "CPU".to_owned()
    } else {
        format!("GPU {}", gpus.join(","))
    };
    [
        Some(device),
        Some(job.title.clone()),
        job.epoch.clone(),
        job.loss.clone(),
        job.best.map(|best| Metric::named("").format(best)),
        job.memory.map(size),
        job.seconds_left.map(duration),
    ]
}

/// The row of a GPU that runs none of this sweep's jobs, with the reason if there is one.
fn idle_gpu_row(entry: &GpuReport) -> Row {
    let state = match (entry.state, entry.usage) {
        (GpuState::Quarantined, _) => "(set aside)".to_owned(),
        (_, None) => "(cannot be read)".to_owned(),
        (_, Some(usage)) if usage.jobs > 0 || usage.held_for_other_sweep => {
            "(another sweep)".to_owned()
        }
        (_, Some(usage)) if !usage.admits(MemoryRequest::Whole) => {
            format!("(others use {})", size(usage.foreign))
        }
        _ => "(idle)".to_owned(),
    };
    let mut row = Row::default();
    row[0] = Some(entry.gpu.to_string());
    row[TITLE_COLUMN] = Some(state);
    row
}

/// The rows under their headings, without the columns that no row fills.
fn table(rows: &[Row], width: usize) -> String {
    let is_filled = |&column: &usize| rows.iter().any(|row| row[column].is_some());
    let columns: Vec<usize> = (0..HEADINGS.len()).filter(is_filled).collect();
    let mut lines: Vec<Vec<String>> = vec![
        columns
            .iter()
            .map(|&column| HEADINGS[column].to_owned())
            .collect(),
    ];
    for row in rows {
        lines.push(
            columns
                .iter()
                .map(|&column| row[column].clone().unwrap_or_default())
                .collect(),
        );
    }
    let widths = column_widths(&lines);
    let other_columns = total_width(&widths) - widths[TITLE_COLUMN];
    let title_width = width.saturating_sub(other_columns).max(MIN_TITLE_WIDTH);
    for line in &mut lines {
        line[TITLE_COLUMN] = shorten(&line[TITLE_COLUMN], title_width);
    }
    grid(lines)
}

/// Cuts out the middle of a title, since the seed at its end is what tells similar jobs apart.
fn shorten(title: &str, width: usize) -> String {
    if measure_text_width(title) <= width {
        return title.to_owned();
    }
    let mut suffixes = title.char_indices().map(|(start, _)| &title[start..]);
    let end = suffixes
        .find(|suffix| measure_text_width(suffix) <= width / 2)
        .unwrap_or_default();
    let start = truncate_str(title, width - measure_text_width(end), "…");
    format!("{start}{end}")
}
