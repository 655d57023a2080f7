//! Decides from the end of a failed job's log whether the job ran out of memory.
//!
//! Only the error that ended the program counts. A warning, or an error that the program has
//! recovered from, may mention memory too.

/// Errors with which a launcher such as torchrun only reports that its child has failed.
const LAUNCHER_ERRORS: [&str; 3] = [
    "ChildFailedError",
    "CalledProcessError",
    "ProcessExitedException",
];
/// Python's exceptions for bugs in a program. Their messages may quote any text, such as a file name.
const PROGRAM_ERRORS: [&str; 6] = [
    "AttributeError",
    "FileNotFoundError",
    "ImportError",
    "KeyError",
    "NameError",
    "TypeError",
];
/// Libraries' names for the out-of-memory error, in lower case.
const OOM_ERROR_NAMES: [&str; 6] = [
    "outofmemoryerror",
    "error_out_of_memory",
    "cudaerrormemoryallocation",
    "cublas_status_alloc_failed",
    "cudnn_status_alloc_failed",
    "oom when allocating",
];
/// The words that may precede "out of memory" in an error message, as in "CUDA out of memory".
const OOM_PREFIXES: [&str; 8] = [
    "",
    "cuda",
    "hip",
    "xpu",
    "gpu",
    "mps backend",
    "ran",
    "the device ran",
];
/// The starts of lines that runtimes and launchers print after a fatal error, in lower case.
const TRAILER_PREFIXES: [&str; 14] = [
    "cuda kernel errors",
    "for debugging",
    "compile with",
    "search for",
    "exception raised from",
    "frame #",
    "aborted",
    "note:",
    "(hint:",
    "caused by",
    "srun:",
    "slurmstepd:",
    "wandb:",
    "set the environment variable",
];

/// Whether the error that ends `tail`, the last lines of a log, is an out-of-memory error.
pub fn is_out_of_memory(tail: &str) -> bool {
    let lines = without_ignored_exceptions(tail);
    let has_traceback = |before: &[&str]| {
        let is_frame = |line: &&str| line.contains("File \"") || line.contains("Traceback (");
        before.iter().any(is_frame)
    };
    // Python's last uncaught exception decides, whatever is printed while the program shuts down.
    if let Some(index) = lines.iter().rposition(|line| is_exception(line))
        && has_traceback(&lines[..index])
    {
        let is_bug = PROGRAM_ERRORS.contains(&exception_name(lines[index]));
        return !is_bug && is_oom_error(lines[index]) || ends_with_oom_error(&lines[index + 1..]);
    }
    ends_with_oom_error(&lines)
}

/// The lines of `tail`, without the tracebacks that Python prints for errors in destructors and exit handlers.
fn without_ignored_exceptions(tail: &str) -> Vec<&str> {
    let mut lines = Vec::new();
    let mut ignored_from = None;
    for line in tail.split(['\n', '\r']) {
        lines.push(line);
        if line.contains("Exception ignored ") {
            ignored_from = Some(lines.len() - 1);
        } else if let Some(start) = ignored_from
            && !line.starts_with(char::is_whitespace)
            && !line.starts_with("Traceback (")
        {
            lines.truncate(start);
            ignored_from = None;
        }
    }
    lines
}

/// Whether the last line that is not a trailer reports an out-of-memory error.
fn ends_with_oom_error(lines: &[&str]) -> bool {
    let is_trailer = |line: &str| {
        let lower = line.to_lowercase();
        line.is_empty()
            || line.starts_with(char::is_whitespace)
            || TRAILER_PREFIXES
                .iter()
                .any(|start| lower.starts_with(start))
    };
    let mut lines = lines.iter().rev();
    let last = lines.find(|line| is_oom_error(line) || !is_trailer(line));
    last.is_some_and(|line| is_oom_error(line))
}

/// The text before the line's first colon, not counting a prefix such as `[rank0]: `.
fn exception_name(line: &str) -> &str {
    let line = match line.split_once("]: ") {
        Some((rank, rest)) if rank.starts_with('[') => rest,
        _ => line,
    };
    line.split(':').next().unwrap_or(line)
}

/// Whether the line is like `ValueError: …` or `KeyboardInterrupt`.
fn is_exception(line: &str) -> bool {
    let name = exception_name(line);
    let is_name = name
        .chars()
        .all(|c| c.is_alphanumeric() || "._".contains(c));
    let endings = ["Error", "Exception", "Interrupt"];
    is_name
        && endings.iter().any(|ending| name.ends_with(ending))
        && !LAUNCHER_ERRORS.iter().any(|error| name.ends_with(error))
}

/// Whether a line reports an out-of-memory error, and is not merely a warning or advice.
fn is_oom_error(line: &str) -> bool {
    let line = line.to_lowercase();
    let is_clause = |clause: &str| {
        let subject = clause.split_once("out of memory").map(|(before, _)| before);
        subject.is_some_and(|subject| OOM_PREFIXES.contains(&subject.trim()))
    };
    let is_advisory = ["warn", "info", "hint", "tip"]
        .iter()
        .any(|level| line.trim_start_matches(['[', ' ']).starts_with(level))
        || line.contains("warning:");
    !is_advisory
        && (OOM_ERROR_NAMES.iter().any(|name| line.contains(name))
            || line.split([':', '"', '\'', '(', ']']).any(is_clause))
}

#[cfg(test)]
mod tests {
    use super::is_out_of_memory;

    const TRACEBACK: &str = "Traceback (most recent call last):\n  File \"t.py\", line 1\n";

    #[test]
    fn the_errors_of_common_libraries_count() {
        let torch = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n";
        for tail in [
            format!("{TRACEBACK}{torch}closing the logger\n"),
            format!(
                "[rank1]: {TRACEBACK}[rank1]: {torch}W0101 sending SIGTERM\n{TRACEBACK}\
                 torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n====\nt.py FAILED\n"
            ),
            "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be reported later\n"
                .into(),
            "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes"
                .into(),
            "terminate called\n  what():  CUDA out of memory\nframe #0: f()\nAborted\n".into(),
            "10%|#\rerror: the device ran out of memory: a buffer of 2 GiB\n".into(),
            "out of memory\n".into(),
        ] {
            assert!(is_out_of_memory(&tail), "{tail}");
        }
    }

    #[test]
    fn a_mention_of_memory_does_not_count() {
        for tail in [
            format!("CUDA out of memory, halving the batch\n{TRACEBACK}KeyError: 'x'\n"),
            format!("{TRACEBACK}RuntimeError: CUDA out of memory\n{TRACEBACK}ValueError: shape\n"),
            format!("{TRACEBACK}    if \"out of memory\" in str(error):\nNameError: error\n"),
            "RuntimeError: CUDA out of memory\nretrying\nepoch 1\nno such file\n".into(),
            "if you run out of memory, lower the batch size\n".into(),
            "WARNING: out of memory, skipping a batch\n".into(),
            String::new(),
        ] {
            assert!(!is_out_of_memory(&tail), "{tail}");
        }
    }
}
