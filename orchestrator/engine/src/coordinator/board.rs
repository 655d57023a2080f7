//! The live view: a sweep's progress and a line for each running job, redrawn in place.

use std::io::{self, Write};
use std::sync::Mutex;

use console::{Term, measure_text_width, truncate_str};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, WeakProgressBar};
use results::Metric;
use results::columns::{column_widths, grid, total_width};

use super::{Activity, CardReport, Report, describe_wait};
use crate::output::{clean, duration, say, size};
use crate::scheduler::{GpuState, SweepProgress, WaitReason};

const BAR: usize = 12;
/// The column of the jobs' titles, which gets the width that the others leave.
const TITLE: usize = 1;
const NARROWEST_TITLE: usize = 12;
/// The lines of the screen that are left to the summary, the headings and the prompt.
const SPARE_LINES: usize = 5;

/// The board that is on the screen, if one is.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Tells the user something from any thread, in lines that stay above the board.
pub fn tell(text: &str) {
    match SHOWN
        .lock()
        .ok()
        .and_then(|shown| shown.as_ref()?.upgrade())
    {
        Some(lines) => {
            lines.println(clean(text).trim_end());
            park_cursor();
        }
        None => say(text),
    }
}

/// indicatif leaves the cursor at the right edge. There the echo of a Ctrl-C would start a new line,
/// and the next drawing would leave the board's first line behind.
fn park_cursor() {
    let _ = io::stderr().write_all(b"\r");
}

/// The lower lines of the terminal. They are cleared when this is dropped.
pub struct Board {
    terminal: Term,
    lines: ProgressBar,
}

impl Board {
    /// `None` if stderr is no terminal on which lines can be redrawn.
    pub fn open() -> Option<Self> {
        let terminal = Term::stderr();
        let target = ProgressDrawTarget::term(terminal.clone(), 20);
        let lines = ProgressBar::with_draw_target(None, target)
            .with_style(ProgressStyle::with_template("{msg}").ok()?)
            .with_finish(ProgressFinish::AndClear);
        if lines.is_hidden() {
            return None;
        }
        *SHOWN.lock().ok()? = Some(lines.downgrade());
        Some(Self { terminal, lines })
    }

    pub fn draw(&self, report: &Report) {
        let (height, width) = self.terminal.size();
        self.lines
            .set_message(render(report, width.into(), height.into()));
        park_cursor();
    }
}

fn render(report: &Report, width: usize, height: usize) -> String {
    let outlook = SweepProgress {
        seconds_left: report.seconds_left(),
        ..report.outlook.clone()
    };
    let filled = BAR * outlook.done / outlook.total().max(1);
    let mut text = format!("[{:BAR$}] {}\n", "=".repeat(filled), summary(&outlook));
    text += &clean(&crate::cluster::describe(&report.slurm));

    let is_idle = |entry: &&CardReport| {
        !report
            .jobs
            .iter()
            .any(|job| job.cards.contains(&entry.card.index))
    };
    let idle = report
        .cards
        .iter()
        .filter(|entry| entry.standing != GpuState::Removed)
        .filter(is_idle);
    let mut rows: Vec<_> = report
        .jobs
        .iter()
        .map(|job| (job.cards.first(), job_row(job)))
        .collect();
    rows.extend(idle.map(|entry| (Some(&entry.card.index), idle_row(entry))));
    rows.sort_by_key(|(card, _)| card.copied().unwrap_or(u32::MAX));
    let more = rows.len().saturating_sub(
        height
            .saturating_sub(SPARE_LINES + report.slurm.len())
            .max(1),
    );
    rows.truncate(rows.len() - more);
    if !rows.is_empty() {
        text += &table(rows.into_iter().map(|(_, row)| row).collect(), width);
    }
    if more > 0 {
        text += &format!("and {more} more");
    }
    let lines: Vec<_> = text
        .lines()
        .map(|line| truncate_str(line, width, "…"))
        .collect();
    lines.join("\n")
}

type Row = [Option<String>; 7];

fn job_row(job: &Activity) -> Row {
    let cards: Vec<_> = job.cards.iter().map(u32::to_string).collect();
    [
        Some(if cards.is_empty() {
            "CPU".to_owned()
        } else {
            format!("GPU {}", cards.join(","))
        }),
        Some(job.title.clone()),
        job.epoch.clone(),
        job.loss.clone(),
        job.best.map(|best| Metric::named("").format(best)),
        job.memory.map(size),
        job.seconds_left.map(duration),
    ]
}

fn idle_row(entry: &CardReport) -> Row {
    let state = match (entry.standing, entry.load) {
        (GpuState::Quarantined, _) => "(set aside)".to_owned(),
        (_, None) => "(cannot be read)".to_owned(),
        (_, Some(load)) if load.jobs > 0 => "(another sweep)".to_owned(),
        (_, Some(load)) if !load.admits(launch::Share::Whole) => {
            format!("(others use {})", size(load.foreign))
        }
        _ => "(idle)".to_owned(),
    };
    [
        Some(entry.card.to_string()),
        Some(state),
        None,
        None,
        None,
        None,
        None,
    ]
}

/// The rows under their headings, without the columns that none of them fills.
fn table(rows: Vec<Row>, width: usize) -> String {
    let headings =
        ["", "job", "epoch", "loss", "best", "memory", "left"].map(|name| Some(name.to_owned()));
    let used: Vec<usize> = (0..headings.len())
        .filter(|&at| rows.iter().any(|row| row[at].is_some()))
        .collect();
    let texts = |row: &Row| {
        used.iter()
            .map(|&at| row[at].clone().unwrap_or_default())
            .collect()
    };
    let mut rows: Vec<Vec<String>> = [&headings].into_iter().chain(&rows).map(texts).collect();
    let widths = column_widths(&rows);
    let others = total_width(&widths) - widths[TITLE];
    let room = width.saturating_sub(others).max(NARROWEST_TITLE);
    for row in &mut rows {
        row[TITLE] = shorten(&row[TITLE], room);
    }
    grid(rows)
}

/// Cuts out the middle, since the seed at the end is what tells neighbours apart.
fn shorten(title: &str, width: usize) -> String {
    if measure_text_width(title) <= width {
        return title.to_owned();
    }
    let mut ends = title.char_indices().map(|(at, _)| &title[at..]);
    let end = ends
        .find(|end| measure_text_width(end) <= width / 2)
        .unwrap_or_default();
    format!(
        "{}{end}",
        truncate_str(title, width - measure_text_width(end), "…")
    )
}

/// Why nothing runs, if nothing does.
pub fn stalled_on(outlook: &SweepProgress) -> Option<WaitReason> {
    let mut waits = outlook.waiting.iter().map(|(wait, _)| *wait);
    waits
        .find(|wait| *wait != WaitReason::Dependency)
        .filter(|_| outlook.running == 0)
}

/// Such as "4/12 jobs done, 2 running, about 41m 10s left".
pub fn summary(outlook: &SweepProgress) -> String {
    let mut text = format!("{}/{} jobs done", outlook.done, outlook.total());
    for (count, word) in [
        (outlook.running, "running"),
        (outlook.failed, "failed"),
        (outlook.blocked, "blocked"),
    ] {
        if count > 0 {
            text += &format!(", {count} {word}");
        }
    }
    if let Some(wait) = stalled_on(outlook) {
        text += &format!(", waiting {}", describe_wait(wait));
    }
    text + &outlook
        .seconds_left
        .map(|left| format!(", about {} left", duration(left)))
        .unwrap_or_default()
}
