//! Ordering, sharing of cores and GPUs, retries, and the circuit breaker.

use std::collections::HashSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[test]
fn a_lone_job_gets_every_core_and_several_split_them() {
    let mut jobs = jobs(3, 0);
    for spec in &mut jobs[1..] {
        spec.needs = vec![JobIndex(0)];
    }
    let mut harness = Harness::start(jobs, 0, None);
    harness.run_to_end(|_| SUCCESS);
    let threads: Vec<_> = harness
        .launched
        .iter()
        .map(|launch| launch.threads)
        .collect();
    assert_eq!(threads, [4, 2, 2]);
}

#[test]
fn cpu_jobs_leave_cores_to_a_gpu_worker() {
    let mut jobs = jobs(7, 0);
    jobs[6].resources.gpus = 1;
    jobs[6].resources.min_threads = 2;
    let mut harness = Harness::start(jobs, 1, None);
    let threads = |launch: &Started| (launch.gpus.len(), launch.threads);
    let launched: Vec<_> = harness.launched.iter().map(threads).collect();
    assert_eq!(launched, [(0, 1), (0, 1), (1, 2)]);
    harness.run_to_end(|_| SUCCESS);
    assert_eq!(harness.progress().done, 7);
}

#[test]
fn gpu_workers_on_every_core_leave_room_for_one_cpu_job() {
    let mut jobs = jobs(6, 0);
    for spec in &mut jobs[..4] {
        spec.resources.gpus = 1;
        spec.resources.min_threads = 2;
    }
    let harness = Harness::start(jobs, 4, None);
    let on_cpu = harness
        .launched
        .iter()
        .filter(|launch| launch.gpus.is_empty());
    assert_eq!((harness.launched.len(), on_cpu.count()), (5, 1));
}

#[test]
fn a_job_never_gets_a_gpu_that_it_excludes() {
    let mut jobs = jobs(6, 1);
    for spec in &mut jobs[..3] {
        spec.resources.excluded_gpus = vec![GpuIndex(0)];
    }
    let mut harness = Harness::start(jobs, 2, None);
    harness.run_to_end(|_| SUCCESS);
    assert_eq!(harness.progress().done, 6);
    let on_old_gpu = harness.launched.iter().filter(|launch| launch.gpus == [0]);
    let jobs: Vec<usize> = on_old_gpu.map(|launch| launch.job).collect();
    assert!(
        !jobs.is_empty() && jobs.iter().all(|&job| job >= 3),
        "{jobs:?}"
    );
}

#[test]
fn a_failure_blocks_its_dependants_until_it_is_retried() {
    let mut jobs = jobs(4, 0);
    jobs[1].needs = vec![JobIndex(0)];
    jobs[2].needs = vec![JobIndex(1)];
    let mut harness = Harness::start(jobs, 0, None);
    let progress = harness.run_to_end(|launch| if launch.job == 0 { FAILURE } else { SUCCESS });
    assert_eq!(
        (progress.done, progress.failed, progress.blocked),
        (1, 1, 2)
    );
    harness.send(Event::Retry(None));
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 4);
}

#[test]
fn the_guess_orders_jobs_until_they_are_measured() {
    let mut jobs = jobs(4, 0);
    for (spec, (group, cost)) in jobs
        .iter_mut()
        .zip([(0, 1.0), (0, 1.0), (1, 5.0), (1, 5.0)])
    {
        spec.group = group;
        spec.cost = cost;
    }
    let mut harness = Harness::start(jobs, 0, Some(1));
    let seconds = |job| if job < 2 { 60.0 } else { 10.0 };
    harness.run_to_end(|launch| {
        JobEnd::Succeeded(JobStats {
            seconds: seconds(launch.job),
            gpu_memory: None,
        })
    });
    assert_eq!(harness.order(), [2, 0, 1, 3]);
}

#[test]
fn time_left_follows_the_measured_rate() {
    let mut harness = Harness::start(jobs(7, 0), 0, Some(2));
    assert_eq!(harness.progress().seconds_left, None);
    harness.now = 10.0;
    for job in [0, 1] {
        harness.end(
            job,
            JobEnd::Succeeded(JobStats {
                seconds: 10.0,
                gpu_memory: None,
            }),
        );
    }
    harness.now = 15.0;
    // Two jobs are half done and three are to come, on two slots.
    assert_eq!(harness.progress().seconds_left, Some(20.0));
}

#[test]
fn a_gpu_that_still_reads_empty_is_not_given_out_twice() {
    let mut declared = jobs(5, 1);
    for spec in &mut declared {
        spec.resources.gpu_memory = GpuMemory::Declared(10 * GIB);
    }
    assert_eq!(Harness::start(declared, 1, None).running.len(), 2);
    assert_eq!(Harness::start(jobs(5, 1), 2, None).running.len(), 2);
}

#[test]
fn a_decoder_never_shares_however_small_it_was() {
    let mut jobs = jobs(4, 1);
    for spec in &mut jobs {
        spec.group = 0;
        spec.resources.gpu_memory = GpuMemory::Whole;
    }
    let mut harness = Harness::start(jobs, 1, None);
    harness.end(
        0,
        JobEnd::Succeeded(JobStats {
            seconds: 1.0,
            gpu_memory: Some(GIB),
        }),
    );
    assert_eq!(harness.running.len(), 1);
}

#[test]
fn two_bad_gpus_do_not_clear_each_other() {
    let mut harness = Harness::start(jobs(30, 1), 3, None);
    let progress = harness.run_to_end(|launch| if launch.gpus == [1] { SUCCESS } else { FAILURE });
    assert_eq!(progress.done, 30);
    assert_eq!(
        [0, 2].map(|gpu| harness.scheduler.gpu_state(GpuIndex(gpu))),
        [GpuState::Quarantined; 2]
    );
}

#[test]
fn a_gpu_comes_back_when_its_failed_jobs_fail_elsewhere_too() {
    let mut harness = Harness::start(jobs(20, 1), 2, None);
    let progress = harness.run_to_end(|launch| {
        if [0, 2, 4].contains(&launch.job) {
            FAILURE
        } else {
            SUCCESS
        }
    });
    assert_eq!((progress.done, progress.failed), (17, 3));
    let told = [
        Notice::Quarantined(GpuIndex(0)),
        Notice::Reinstated(GpuIndex(0)),
    ]
    .map(Action::Notify);
    assert!(
        told.iter()
            .all(|notice| harness.other_actions.contains(notice)),
        "{:?}",
        harness.other_actions
    );
}

#[test]
fn a_bad_gpu_loses_no_job_of_a_short_sweep_either() {
    let mut harness = Harness::start(jobs(2, 1), 2, None);
    assert_eq!(
        harness
            .run_to_end(|launch| if launch.gpus == [0] { FAILURE } else { SUCCESS })
            .done,
        2
    );
}

#[test]
fn the_only_gpu_that_is_free_is_not_quarantined() {
    let mut harness = Harness::on(jobs(10, 1), &[(24, 0), (24, 20)], None);
    assert_eq!(
        harness
            .run_to_end(|launch| if launch.job < 4 { FAILURE } else { SUCCESS })
            .done,
        6
    );
}

#[test]
fn jobs_that_fit_only_one_gpu_never_wait_for_another() {
    let mut jobs = jobs(12, 1);
    for spec in &mut jobs[..6] {
        spec.resources.gpu_memory = GpuMemory::Declared(20 * GIB);
    }
    let mut harness = Harness::on(jobs, &[(24, 0), (12, 0)], None);
    let progress = harness.run_to_end(|launch| if launch.job < 6 { FAILURE } else { SUCCESS });
    assert_eq!((progress.done, progress.failed), (6, 6));
    assert!(
        harness
            .launched
            .iter()
            .all(|launch| launch.job >= 6 || launch.gpus == [0])
    );
}

#[test]
fn any_run_of_events_ends_with_no_job_done_twice() {
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut jobs = jobs(random.random_range(1..40), 0);
        for (job, spec) in jobs.iter_mut().enumerate() {
            spec.resources.gpus = random.random_range(0..3);
            spec.retries = random.random_range(0..2);
            spec.resources.gpu_memory = GpuMemory::Declared(random.random_range(1..24) * GIB);
            if job > 0 && random.random_bool(0.3) {
                spec.needs.push(JobIndex(random.random_range(0..job)));
            }
        }
        let count = jobs.len();
        let limit = random.random_range(1..6);
        let mut harness = Harness::on(jobs, &[(24, 0), (24, 0), (8, 0)], Some(limit));
        let mut done = HashSet::new();
        while !harness.running.is_empty() {
            assert!(
                harness.running.len() <= limit
                    && harness
                        .running
                        .iter()
                        .all(|launch| !done.contains(&launch.job))
            );
            let job = harness.running[random.random_range(0..harness.running.len())].job;
            match random.random_range(0..12) {
                0 => harness.send(Event::Cancel(JobIndex(random.random_range(0..count)))),
                1 => harness.send(Event::Retry(Some(JobIndex(random.random_range(0..count))))),
                2 => harness.end(job, JobEnd::RunnerDied),
                3 => harness.end(job, JobEnd::GpuFull),
                4 => harness.end(job, JobEnd::Failed(FailureCause::OutOfMemory)),
                5..9 => harness.end(job, FAILURE),
                _ => {
                    done.insert(job);
                    harness.end(job, SUCCESS);
                }
            }
        }
        assert!(harness.scheduler.is_idle(), "seed {seed} hangs");
        assert_eq!(
            (harness.progress().done, harness.progress().total()),
            (done.len(), count)
        );
    }
}

#[test]
fn a_broken_start_does_not_stop_the_rest() {
    let mut harness = Harness::start(jobs(100, 0), 0, Some(1));
    assert_eq!(
        harness
            .run_to_end(|launch| if launch.job < 90 { FAILURE } else { SUCCESS })
            .done,
        10
    );
}

#[test]
fn failing_everywhere_stops_early_on_any_pool() {
    for (pool, gpus) in [(0, 0), (1, 1), (4, 1)] {
        let mut harness = Harness::start(jobs(500, gpus), pool, None);
        harness.run_to_end(|_| FAILURE);
        assert_eq!(harness.scheduler.halt(), Some(Halt::AllFailing));
        assert!(
            harness.launched.len() < 20,
            "{} launches",
            harness.launched.len()
        );
    }
}

#[test]
fn a_job_that_keeps_running_lifts_the_pause() {
    let mut harness = Harness::start(jobs(100, 0), 0, Some(2));
    while let Some(launch) = harness.running.get(1).cloned() {
        harness.end(launch.job, FAILURE);
    }
    assert!(
        harness
            .progress()
            .waiting
            .iter()
            .any(|(wait, _)| *wait == WaitReason::FailureCheck)
    );
    harness.now = 60.0;
    harness.send(Event::Tick);
    assert_eq!(harness.running.len(), 2);
}

#[test]
fn orphans_take_slots_and_other_sweeps_jobs_do_not() {
    let mut jobs = jobs(5, 0);
    (jobs[0].initial, jobs[1].initial) = (InitialState::Orphaned, InitialState::External);
    let mut harness = Harness::start(jobs, 0, Some(2));
    assert_eq!(harness.order(), [2]);
    harness.send(Event::Halt(Halt::Interrupted));
    assert_eq!(
        harness.other_actions,
        [0, 2].map(|job| Action::Stop {
            job: JobIndex(job),
            kill: false
        })
    );
}

#[test]
fn a_job_whose_runner_keeps_dying_is_given_up() {
    let mut harness = Harness::start(jobs(1, 0), 0, None);
    assert_eq!(harness.run_to_end(|_| JobEnd::RunnerDied).failed, 1);
    assert_eq!(harness.launched.len(), 4);
}
