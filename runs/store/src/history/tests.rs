//! Tests of histories and final metrics, on simulated attempts in a temporary folder.

use std::fs::{self, File};
use std::io::Write;

use super::*;
use crate::{Attempt, JobFolder, StartMode};

/// Parses rows that are separated by spaces in place of newlines.
fn parsed(text: &str) -> Vec<MetricsRow> {
    parse_rows(lines(text).as_bytes())
        .map(MetricsRow::from)
        .collect()
}

fn lines(text: &str) -> String {
    text.replace("} ", "}\n")
}

struct TestJob {
    folder: JobFolder,
    attempts: u32,
    _store: tempfile::TempDir,
}

impl TestJob {
    /// A job with one attempt for each of `texts`. Each attempt resumes the previous one and
    /// appends its text.
    fn with_attempts(texts: &[&str]) -> Self {
        let store = tempfile::tempdir().unwrap();
        let mut job = Self {
            folder: JobFolder {
                path: store.path().join("job"),
            },
            attempts: 0,
            _store: store,
        };
        for text in texts {
            job.begin(Some(match job.attempts {
                0 => StartMode::Fresh,
                _ => StartMode::Continued { saved_last: false },
            }));
            job.append(&lines(text));
        }
        job
    }

    fn begin(&mut self, start: Option<StartMode>) {
        self.attempts += 1;
        let mut attempt: Attempt = serde_json::from_value(serde_json::json!({
            "number": self.attempts, "sweep": "0".repeat(32), "mark": "", "version": "",
            "host": "", "cards": [], "threads": 1, "started": 0.0,
        }))
        .unwrap();
        attempt.start = start;
        let lock = self.folder.try_lock().unwrap().unwrap();
        lock.begin(&attempt).unwrap();
    }

    fn append(&self, text: &str) {
        let path = self.folder.attempt(self.attempts).metrics();
        let file = File::options().create(true).append(true).open(path);
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn history(&self) -> Vec<MetricsRow> {
        HistoryReader::default().read(&self.folder).unwrap()
    }

    fn result(&self, world_size: Option<usize>) -> Result<FinalMetrics, String> {
        let mut reader = HistoryReader::default();
        reader.read(&self.folder).unwrap();
        reader.result(world_size)
    }

    fn value(&self, name: &str) -> Option<f64> {
        self.result(None).unwrap().metrics[name]
    }
}

#[test]
fn a_file_that_grows_gives_each_line_once() {
    let text = "{\"a\":1}\nbad\n{\"a\":{\"b\":23}}\n{\"a\":4}";
    let job = TestJob::with_attempts(&[""]);
    let mut reader = HistoryReader::default();
    for length in 1..=text.len() {
        job.append(&text[length - 1..length]);
        assert_eq!(reader.read(&job.folder).unwrap(), parsed(&text[..length]));
    }
    assert_eq!(job.history().len(), 3);
}

#[test]
fn steps_that_are_computed_again_replace_the_first_pass() {
    for (case, attempts, expected) in [
        (
            "a row with more metrics than its replacement",
            &[
                r#"{"epoch":1,"a":6,"best":6} {"epoch":2,"a":9,"best":9} "#,
                r#"{"epoch":2,"a":5} "#,
            ][..],
            r#"{"epoch":1,"a":6,"best":6} {"epoch":2,"a":5}"#,
        ),
        (
            "rows without a counter, or with another, go with their step",
            &[
                r#"{"step":1,"a":1} {"best":1} {"step":2,"a":2} {"best":2} {"epoch":1,"v":1} "#,
                r#"{"params":7} {"step":2,"a":5} "#,
            ],
            r#"{"step":1,"a":1} {"best":1} {"params":7} {"step":2,"a":5}"#,
        ),
        (
            "two rollbacks, and an attempt that reports nothing",
            &[
                r#"{"_step":1,"a":1} {"_step":2,"a":2} {"_step":3,"a":3} {"_step":4,"a"#,
                "",
                r#"{"_step":3,"a":4} {"_step":4,"a":4} "#,
                r#"{"_step":2,"a":5}"#,
            ],
            r#"{"_step":1,"a":1} {"_step":2,"a":5}"#,
        ),
        (
            "steps that start again in each epoch",
            &[
                r#"{"epoch":1,"step":1,"a":1} {"epoch":1,"step":2,"a":2} {"epoch":2,"step":1,"a":3} "#,
                r#"{"epoch":2,"step":1,"a":4} "#,
            ],
            r#"{"epoch":1,"step":1,"a":1} {"epoch":1,"step":2,"a":2} {"epoch":2,"step":1,"a":4}"#,
        ),
        (
            "only the last pass of a counter is rolled back",
            &[
                r#"{"epoch":1,"a":1} {"epoch":2,"a":2} {"first":2} {"epoch":1,"a":3} "#,
                r#"{"epoch":1,"a":4} "#,
            ],
            r#"{"epoch":1,"a":1} {"epoch":2,"a":2} {"first":2} {"epoch":1,"a":4}"#,
        ),
        (
            "the checkpoint is evaluated again before the next step",
            &[
                r#"{"step":1,"a":1} {"step":2,"a":6,"best":6} {"step":3,"a":9,"best":9} "#,
                r#"{"step":2,"a":6} {"step":3,"a":5} "#,
            ],
            r#"{"step":1,"a":1} {"step":2,"best":6} {"step":2,"a":6} {"step":3,"a":5}"#,
        ),
    ] {
        assert_eq!(
            TestJob::with_attempts(attempts).history(),
            parsed(expected),
            "{case}"
        );
    }
}

#[test]
fn rows_that_nothing_replaces_are_all_kept() {
    for attempts in [
        [r#"{"a":1} {"a":2} "#, r#"{"a":2} "#],
        [r#"{"step":1,"a":1} "#, r#"{"step":2,"a":2} "#],
        [
            r#"{"epoch":1,"a":1} {"epoch":2,"a":0} "#,
            r#"{"epoch":1,"test":1} "#,
        ],
        [
            r#"{"fold":1,"epoch":1,"a":1} {"fold":1,"epoch":2,"a":2} "#,
            r#"{"fold":2,"epoch":1,"a":3} "#,
        ],
    ] {
        assert_eq!(
            TestJob::with_attempts(&attempts).history(),
            parsed(&attempts.concat())
        );
    }
}

#[test]
fn a_fresh_attempt_inherits_nothing() {
    let mut job = TestJob::with_attempts(&[r#"{"old":1} bad"#]);
    job.begin(Some(StartMode::Fresh));
    job.append(r#"{"a":1}"#);
    let expected = FinalMetrics {
        metrics: [("a".into(), Some(1.0))].into(),
        notes: Vec::new(),
    };
    assert_eq!(job.result(None), Ok(expected));
}

#[test]
fn attempts_of_format_1_are_joined_by_their_copied_lines() {
    let mut job = TestJob::with_attempts(&[]);
    let first = lines(r#"{"step":1,"a":1} {"step":2,"a":2} "#);
    for text in [first.clone(), first + r#"{"step":2,"a":5}"#] {
        job.begin(None);
        job.append(&text);
    }
    assert_eq!(
        job.history(),
        parsed(r#"{"step":1,"a":1} {"step":2,"a":5}"#)
    );
}

#[test]
fn a_program_that_overwrites_its_file_keeps_the_steps_before_its_checkpoint() {
    let job = TestJob::with_attempts(&[r#"{"step":1,"best":1,"a":1} {"step":2,"a":2} "#, ""]);
    fs::write(job.folder.attempt(2).metrics(), r#"{"step":2,"a":5}"#).unwrap();
    assert_eq!((job.value("best"), job.value("a")), (Some(1.0), Some(5.0)));
}

#[test]
fn an_unreadable_line_never_makes_an_earlier_value_the_result() {
    for bad in [r#"{"epoch":2,"acc":tensor(0.9)}"#, "acc=0.9", "0.9"] {
        let first = format!("{{\"epoch\":1,\"acc\":0.5}}\n{bad}\n");
        for attempts in [&[&*first][..], &[&first, ""], &[&first, r#"{"test":1}"#]] {
            let error = TestJob::with_attempts(attempts).result(None).unwrap_err();
            assert!(error.starts_with(&format!("line 2 is not one JSON object: {bad}")));
        }
        let reported_again = TestJob::with_attempts(&[&first, r#"{"epoch":2,"acc":0.8}"#]);
        assert_eq!(reported_again.value("acc"), Some(0.8));
    }
    for truncated in [r#"{"epoch":2,"acc":0."#, r#"{"epoch":2,"a"#, "\0\0\0"] {
        let first = format!("{{\"epoch\":1,\"acc\":0.5}}\n{truncated}");
        let result = TestJob::with_attempts(&[&first, r#"{"test":1}"#])
            .result(None)
            .unwrap();
        assert_eq!(result.metrics["acc"], None, "{truncated}");
        assert!(result.notes[0].starts_with("`acc`: the last value is unknown"));
        let reported_again = TestJob::with_attempts(&[&first, r#"{"epoch":2,"acc":0.8}"#]);
        assert_eq!(reported_again.value("acc"), Some(0.8));
    }
}

#[test]
fn a_result_does_not_depend_on_the_order_of_the_ranks() {
    for (rank_field, world_size) in [(true, None), (false, Some(3))] {
        let row = |rank: usize, epoch: usize| {
            let field = format!(r#""rank":{rank},"#);
            let field = if rank_field { &field } else { "" };
            let acc = [0.1, 0.2, 0.9][rank] * epoch as f64;
            format!(r#"{{{field}"epoch":{epoch},"acc":{acc}}} "#)
        };
        let results = [[0, 1, 2], [2, 0, 1], [1, 2, 0]].map(|order| {
            let text = order.map(|rank| row(rank, 1) + &row(rank, 2)).concat();
            let job = TestJob::with_attempts(&[&text]);
            assert_eq!(average_ranks(job.history(), world_size).len(), 2);
            job.result(world_size).unwrap()
        });
        assert!(results.iter().all(|result| *result == results[0]));
        assert!((results[0].metrics["acc"].unwrap() - 0.8).abs() < 1e-12);
        assert!(results[0].notes[0].contains("their mean is used"));
    }
}

#[test]
fn rows_that_ranks_wrote_into_each_other_fail_a_job_only_if_they_are_its_last() {
    let row = |value: usize| {
        let fields = Vec::from_iter((0..600).map(|class| format!("\"c{class}\":{value}")));
        format!("{{{}}}\n", fields.join(","))
    };
    let first = row(1);
    for cut in 4096..4106 {
        let mixed = [&first[..cut], &row(2), &first[cut..]].concat();
        let result = TestJob::with_attempts(&[&(mixed.clone() + &row(3))])
            .result(None)
            .unwrap();
        assert_eq!(
            Vec::from_iter(result.metrics.into_values()),
            [Some(3.0); 600]
        );
        assert!(result.notes[0].contains("have mixed their lines"));
        let error = TestJob::with_attempts(&[&(row(0) + &mixed)])
            .result(None)
            .unwrap_err();
        assert!(error.contains("have mixed their lines"), "{error}");
    }
}

/// The rows of one of two ranks for steps 1000 to 1499. The ranks' mean loss is the step.
fn buffered_rows(rank: usize) -> String {
    let row = |step: usize| format!("{{\"step\":{step},\"loss\":{}}}\n", step - 1 + 2 * rank);
    (1000..1500).map(row).collect()
}

#[test]
fn ranks_that_flush_full_buffers_of_short_rows_give_the_last_steps_mean() {
    let first = buffered_rows(0);
    let second = buffered_rows(1);
    for cut in 4096..4160 {
        for text in [
            [&first[..cut], &second, &first[cut..]].concat(),
            [
                &first[..cut],
                &second[..8192],
                &first[cut..],
                &second[8192..],
            ]
            .concat(),
            [
                &second[..cut],
                &first[..8192],
                &second[cut..],
                &first[8192..],
            ]
            .concat(),
        ] {
            let job = TestJob::with_attempts(&[""]);
            job.append(&text);
            let metrics = job.result(Some(2)).unwrap().metrics;
            let expected = (Some(1499.0), Some(1499.0));
            assert_eq!((metrics["step"], metrics["loss"]), expected, "{cut}");
        }
    }
}

#[test]
fn a_last_step_that_lacks_a_ranks_row_is_no_result() {
    let first = buffered_rows(0);
    let second = buffered_rows(1);
    let cut = first.len() - 8;
    let job = TestJob::with_attempts(&[""]);
    job.append(
        &[
            &first[..cut],
            &second[..8200],
            &first[cut..],
            &second[8200..],
        ]
        .concat(),
    );
    let error = job.result(Some(2)).unwrap_err();
    assert!(
        error.contains("last value of `loss` is unreadable"),
        "{error}"
    );
}

#[test]
fn final_rows_without_a_counter_are_averaged_if_every_rank_reports() {
    let epoch = r#"{"epoch":1,"a":1} "#;
    for finals in [r#"{"test":1} {"test":3}"#, r#"{"test":3} {"test":1}"#] {
        let job = TestJob::with_attempts(&[&[epoch, epoch, finals].concat()]);
        assert_eq!(job.result(Some(2)).unwrap().metrics["test"], Some(2.0));
    }
    let last = r#"{"epoch":2,"a":1} "#;
    let text = [epoch, epoch, r#"{"best":1} "#, last, last, r#"{"best":3}"#].concat();
    let best_of_rank_0 = TestJob::with_attempts(&[&text]).result(Some(2)).unwrap();
    assert_eq!(best_of_rank_0.metrics["best"], Some(3.0));
    let rank_0_only = TestJob::with_attempts(&[&[epoch, r#"{"test":1} {"test":3}"#].concat()]);
    assert_eq!(
        rank_0_only.result(Some(2)).unwrap().metrics["test"],
        Some(3.0)
    );
}

#[test]
fn the_counters_of_common_trainers_show_a_rollback() {
    for counter in [
        "train_step",
        "current_epoch",
        "num_updates",
        "timestep",
        "batch_idx",
    ] {
        let first = r#"{"step":1,"a":6,"best":6} {"step":2,"a":9,"best":9} "#;
        let attempts = [first, r#"{"step":2,"a":5}"#].map(|text| text.replace("step", counter));
        let job = TestJob::with_attempts(&[&attempts[0], &attempts[1]]);
        assert_eq!(job.value("best"), Some(6.0), "{counter}");
    }
}

#[test]
fn one_process_that_reports_a_step_several_times_keeps_its_last_value() {
    for (text, world_size) in [
        (r#"{"epoch":1,"a":1} {"epoch":1,"a":3}"#, None),
        (
            r#"{"epoch":1,"a":1} {"epoch":1,"a":2} {"epoch":1,"a":3}"#,
            Some(2),
        ),
        (
            r#"{"epoch":1,"on":"train","a":1} {"epoch":1,"on":"val","a":3}"#,
            Some(2),
        ),
        (
            r#"{"epoch":1,"rank":8,"a":1} {"epoch":1,"rank":4,"a":3}"#,
            None,
        ),
    ] {
        let result = TestJob::with_attempts(&[text]).result(world_size).unwrap();
        assert_eq!(result.metrics["a"], Some(3.0), "{text}");
        assert!(result.notes[0].contains("the one written last is used"));
    }
}

#[test]
fn what_is_left_out_of_a_result_is_named() {
    let job = TestJob::with_attempts(&[
        r#"{"step":1,"a":1,"b":1} {"step":2,"a":2,"diverged":true} "#,
        r#"{"step":2,"a":3,"b":"75%","list":[1]}"#,
    ]);
    let result = job.result(None).unwrap();
    assert_eq!(result.metrics["b"], None);
    assert!(result.notes[0].starts_with("`b`, `list`: reported as text or as a list"));
    assert!(result.notes[1].starts_with("`diverged`: left out"));
}

#[test]
fn a_live_reader_starts_over_after_a_rollback() {
    let job = TestJob::with_attempts(&[r#"{"step":1,"a":1} {"step":2,"a":9} "#, ""]);
    let mut reader = HistoryReader::default();
    let mut shown = Vec::new();
    let mut poll = || {
        for _ in 0..10 {
            let new = reader.take_new(&job.folder, 2, 7).unwrap();
            if new.replace_earlier {
                shown.clear();
            }
            shown.extend(new.rows.iter().map(|row| row["a"].unwrap()));
        }
        shown.clone()
    };
    assert_eq!(poll(), [1.0, 9.0]);
    job.append("{\"step\":2,\"a\":5}\n");
    assert_eq!(poll(), [1.0, 5.0]);
    job.append("{\"step\":3,\"a\":6}\n");
    assert_eq!(poll(), [1.0, 5.0, 6.0]);
}
