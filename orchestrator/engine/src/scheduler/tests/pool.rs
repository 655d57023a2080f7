//! Jobs with several GPUs, lost GPUs, declared cores and memory, and jobs that are added later.

use std::time::{Duration, Instant};

use super::*;

fn quarantined(harness: &Harness) -> Vec<usize> {
    let gpus = 0..harness.reading.len();
    gpus.filter(|&gpu| harness.scheduler.gpu_state(GpuIndex(gpu)) == GpuState::Quarantined)
        .collect()
}

/// Runs a sweep in which jobs on the `faulty` GPUs fail, either at once or in their turn.
fn run_with_faulty(harness: &mut Harness, faulty: &[usize], at_once: bool) -> SweepProgress {
    let fails = |launch: &Started| launch.gpus.iter().any(|gpu| faulty.contains(gpu));
    while let Some(oldest) = harness.running.front() {
        let failing = harness
            .running
            .iter()
            .find(|launch| at_once && fails(launch));
        let launch = failing.unwrap_or(oldest).clone();
        harness.end(launch.job, if fails(&launch) { FAILURE } else { SUCCESS });
    }
    assert!(harness.scheduler.is_idle());
    harness.progress()
}

#[test]
fn one_faulty_gpu_is_found_whatever_the_jobs_size() {
    for (pool, per_job) in [(4, 1), (4, 2), (3, 2), (4, 3), (5, 2), (8, 2), (8, 4)] {
        for faulty in 0..pool {
            for at_once in [true, false] {
                let mut harness = Harness::start(jobs(40, per_job), pool, None);
                let progress = run_with_faulty(&mut harness, &[faulty], at_once);
                let case = format!("GPU {faulty} of {pool}, {per_job} a job, at once: {at_once}");
                assert_eq!(progress.done, 40, "{case}");
                let was_used = |launch: &Started| launch.gpus.contains(&faulty);
                let uses = harness.launched.iter().filter(|launch| was_used(launch));
                let expected = Vec::from_iter((uses.count() > 0).then_some(faulty));
                assert_eq!(quarantined(&harness), expected, "{case}");
            }
        }
    }
}

#[test]
fn two_faulty_gpus_of_one_pair_are_both_found() {
    let mut harness = Harness::start(jobs(40, 2), 6, None);
    assert_eq!(run_with_faulty(&mut harness, &[2, 3], true).done, 40);
    assert_eq!(quarantined(&harness), [2, 3]);
}

#[test]
fn a_working_set_is_found_when_each_first_set_has_a_faulty_gpu() {
    for (pool, per_job) in [(4, 2), (8, 4)] {
        for first in 0..pool / 2 {
            for second in pool / 2..pool {
                let mut harness = Harness::start(jobs(24, per_job), pool, None);
                let progress = run_with_faulty(&mut harness, &[first, second], true);
                assert_eq!(progress.done, 24, "GPUs {first} and {second} of {pool}");
            }
        }
    }
}

#[test]
fn jobs_that_all_fail_on_two_gpus_cost_no_gpu() {
    let mut harness = Harness::start(jobs(40, 2), 4, None);
    harness.run_to_end(|_| FAILURE);
    assert_eq!(harness.scheduler.halt(), Some(Halt::AllFailing));
    assert_eq!(harness.notices(), []);
}

#[test]
fn gpus_on_which_jobs_keep_failing_are_tried_again_after_a_back_off() {
    let mut harness = Harness::start(jobs(8, 2), 4, None);
    harness.end(1, FAILURE);
    for (job, backoff) in [(2, 1.0), (3, 2.0), (4, 4.0)] {
        harness.end(job, FAILURE);
        harness.advance(backoff - 0.5);
        assert_eq!(harness.running_jobs(), [0]);
        harness.advance(0.5);
    }
    harness.end(5, SUCCESS);
    assert_eq!(harness.running[1].gpus, [2, 3]);
}

#[test]
fn the_last_job_runs_again_if_it_dies_with_its_gpu() {
    let mut harness = Harness::start(jobs(3, 1), 2, None);
    harness.end(0, SUCCESS);
    harness.end(1, SUCCESS);
    harness.reading[0] = None;
    harness.end(2, FAILURE);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 3);
    assert_eq!(harness.notices()[0], Notice::GpuLost(GpuIndex(0)));
}

#[test]
fn the_wait_for_a_reading_after_a_failure_ends() {
    let mut scheduler = Harness::start(jobs(1, 1), 2, None).scheduler;
    let _ = scheduler.step(Event::Ended(JobIndex(0), FAILURE), 0.0);
    assert!(!scheduler.is_idle() && scheduler.needs_gpu_usage());
    let _ = scheduler.step(Event::Tick, 60.0);
    assert!(scheduler.is_idle());
}

#[test]
fn a_failure_on_a_trusted_gpu_is_settled_once_the_queue_is_empty() {
    let mut harness = Harness::start(jobs(3, 1), 2, None);
    harness.end(1, SUCCESS);
    harness.end(2, FAILURE);
    assert_eq!(harness.running_jobs(), [0]);
    assert!(harness.scheduler.is_settled(JobIndex(2)));
}

#[test]
fn a_gpu_that_breaks_during_the_sweep_loses_no_job() {
    let mut harness = Harness::start(jobs(30, 2), 4, None);
    for job in 0..6 {
        harness.end(job, SUCCESS);
    }
    assert_eq!(run_with_faulty(&mut harness, &[1], true).done, 30);
    assert_eq!(quarantined(&harness), [1]);
}

#[test]
fn faulty_jobs_with_two_gpus_cost_no_gpu() {
    let mut harness = Harness::start(jobs(40, 2), 4, None);
    let progress = harness.run_to_end(|launch| {
        if launch.job % 4 == 1 {
            FAILURE
        } else {
            SUCCESS
        }
    });
    assert_eq!((progress.done, progress.failed), (30, 10));
    assert!(quarantined(&harness).is_empty());
}

#[test]
fn a_job_that_needs_a_quarantined_gpu_still_gets_it() {
    let mut harness = Harness::start(jobs(12, 1), 2, None);
    run_with_faulty(&mut harness, &[0], true);
    assert_eq!(quarantined(&harness), [0]);
    harness.add(jobs(1, 2));
    assert_eq!(harness.running[0].gpus, [0, 1]);
}

#[test]
fn a_failure_is_not_settled_while_its_gpu_may_be_at_fault() {
    let mut specs = jobs(3, 1);
    specs[2].needs = vec![JobIndex(0)];
    let mut harness = Harness::start(specs, 2, None);
    let settled = |harness: &Harness| [0, 2].map(|job| harness.scheduler.is_settled(JobIndex(job)));
    harness.end(0, FAILURE);
    assert_eq!(settled(&harness), [false; 2]);
    harness.end(1, SUCCESS);
    assert_eq!(harness.running_jobs(), [0]);
    harness.end(0, FAILURE);
    assert_eq!(settled(&harness), [true; 2]);
}

#[test]
fn small_jobs_fill_idle_gpus_behind_any_number_of_large_ones() {
    let mut specs = jobs(2000, 4);
    for spec in &mut specs[1990..] {
        spec.resources.gpus = 1;
    }
    let mut harness = Harness::on(specs, &[(24, 0), (24, 0), (24, 0), (24, 20)], None);
    assert_eq!(harness.running.len(), 3);
    harness.end_all(|_| SUCCESS);
    assert_eq!(harness.progress().done, 10);
    assert!(harness.scheduler.held_gpus().gpus.is_empty());
}

/// 100 small jobs, of which some are running when the best job in the queue, number 100, is added.
fn add_large_job(small_gpus: u32, large: JobResources) -> Harness {
    let mut specs = jobs(101, small_gpus);
    for spec in &mut specs {
        spec.resources.memory = Some(GIB);
    }
    let mut last = specs.split_off(100);
    last[0].cost = 10.0;
    last[0].resources = large;
    let mut harness = Harness::start(specs, 4, None);
    harness.add(last);
    harness
}

#[test]
fn a_large_job_gets_its_turn() {
    let default = JobResources::default;
    for (small_gpus, large) in [
        (
            1,
            JobResources {
                gpus: 4,
                ..default()
            },
        ),
        (
            1,
            JobResources {
                gpus: 2,
                ..default()
            },
        ),
        (
            0,
            JobResources {
                cpus: Some(CORES),
                ..default()
            },
        ),
        (
            1,
            JobResources {
                cpus: Some(CORES),
                ..default()
            },
        ),
        (
            0,
            JobResources {
                memory: Some(MEMORY),
                ..default()
            },
        ),
    ] {
        let mut harness = add_large_job(small_gpus, large.clone());
        assert_eq!(harness.run_to_end(|_| SUCCESS).done, 101);
        let position = harness.order().iter().position(|&job| job == 100).unwrap();
        assert!(position <= 8, "{large:?} started as number {position}");
    }
}

#[test]
fn gpus_are_not_drained_while_a_long_job_blocks_the_large_one() {
    let large = JobResources {
        gpus: 4,
        ..JobResources::default()
    };
    let mut harness = add_large_job(1, large);
    for _ in 0..50 {
        harness.end(harness.running[1].job, SUCCESS);
        assert_eq!(harness.running.len(), 4);
    }
    for _ in 0..4 {
        harness.end(harness.running[0].job, SUCCESS);
    }
    assert_eq!(harness.running_jobs(), [100]);
}

#[test]
fn gpus_that_another_sweep_keeps_refilling_are_held() {
    let reserve = |harness: &mut Harness, gpu: usize, time: u64| {
        let usage = harness.reading[gpu].as_mut().unwrap();
        *usage = GpuUsage {
            oldest_reservation: Some(time),
            newest_reservation: Some(time),
            ..usage.without_jobs()
        };
        usage.add(MemoryRequest::Whole);
        harness.send(Event::Tick);
    };
    let mut harness = Harness::start(Vec::new(), 3, None);
    for gpu in 0..3 {
        reserve(&mut harness, gpu, 1);
    }
    harness.add(jobs(1, 2));
    reserve(&mut harness, 2, 2);
    assert!(harness.scheduler.held_gpus().gpus.is_empty());
    reserve(&mut harness, 1, 3);
    assert_eq!(harness.scheduler.held_gpus().gpus, [1, 2].map(GpuIndex));
}

#[test]
fn a_gpu_that_is_held_for_another_sweep_gets_no_job() {
    let mut harness = Harness::start(Vec::new(), 2, None);
    harness.reading[0].as_mut().unwrap().held_for_other_sweep = true;
    harness.send(Event::Tick);
    harness.add(jobs(4, 1));
    harness.run_to_end(|_| SUCCESS);
    assert!(harness.launched.iter().all(|launch| launch.gpus == [1]));
}

#[test]
fn a_lost_gpu_is_named_and_ends_the_wait() {
    let mut harness = Harness::start(jobs(3, 1), 1, None);
    harness.reading[0] = None;
    harness.end(0, SUCCESS);
    harness.advance(5.0);
    let shortage = Shortage::Gpus {
        needed: 1,
        available: 0,
        unusable: vec![(GpuIndex(0), Unusable::Lost)],
    };
    let expected = [
        Notice::GpuLost(GpuIndex(0)),
        Notice::CannotStart(JobIndex(1), shortage),
    ];
    assert_eq!(harness.progress().waiting, [(WaitReason::UsableGpus, 2)]);
    assert!(!harness.scheduler.is_idle());
    harness.advance(60.0);
    assert_eq!(harness.notices(), expected);
    assert_eq!(harness.scheduler.halt(), Some(Halt::Unschedulable));
    assert!(harness.scheduler.is_idle());
}

#[test]
fn a_lost_gpu_that_recovers_is_used_again() {
    let mut harness = Harness::start(jobs(3, 1), 1, None);
    let usage = harness.reading[0].take();
    harness.end(0, SUCCESS);
    harness.advance(30.0);
    harness.reading[0] = usage;
    harness.advance(1.0);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 3);
    assert!(
        harness
            .notices()
            .contains(&Notice::GpuRecovered(GpuIndex(0)))
    );
}

#[test]
fn a_job_that_dies_with_its_gpu_runs_on_another() {
    let mut harness = Harness::start(jobs(8, 1), 2, None);
    harness.end(0, SUCCESS);
    harness.end(1, SUCCESS);
    harness.reading[0] = None;
    harness.end(2, FAILURE);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 8);
}

#[test]
fn a_job_waits_for_a_removed_gpu_and_says_so() {
    let mut harness = Harness::start(jobs(2, 2), 2, None);
    let gpu = GpuIndex(1);
    harness.send(Event::RemoveGpu { gpu, evict: false });
    harness.end(0, SUCCESS);
    harness.advance(3600.0);
    assert!(matches!(harness.notices()[..], [Notice::CannotStart(..)]));
    harness.send(Event::AddGpu(gpu));
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 2);
}

#[test]
fn a_job_larger_than_the_host_does_not_hold_up_the_others() {
    let mut specs = jobs(6, 0);
    specs[0].resources.cpus = Some(CORES + 1);
    specs[1].resources.memory = Some(MEMORY + 1);
    let mut harness = Harness::start(specs, 0, None);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 4);
    assert_eq!(harness.scheduler.halt(), Some(Halt::Unschedulable));
    assert_eq!(harness.notices().len(), 2);
}

#[test]
fn declared_cores_and_memory_limit_jobs_even_under_a_job_limit() {
    let mut specs = jobs(6, 0);
    for spec in &mut specs {
        spec.resources.cpus = Some(2);
    }
    let harness = Harness::start(specs.clone(), 0, Some(6));
    let threads: Vec<_> = harness.running.iter().map(|job| job.threads).collect();
    assert_eq!(threads, [2, 2]);
    specs[0].resources.memory = Some(10 * GIB);
    specs[1].resources.memory = Some(10 * GIB);
    assert_eq!(Harness::start(specs, 0, Some(6)).running_jobs(), [0, 2]);
}

#[test]
fn a_gpu_worker_counts_as_two_cores_against_declared_ones() {
    let mut specs = jobs(4, 0);
    for spec in &mut specs[1..] {
        spec.resources.cpus = Some(1);
    }
    specs[0].resources.gpus = 1;
    specs[0].resources.min_threads = 2;
    assert_eq!(Harness::start(specs, 1, None).running_jobs(), [1, 2, 0]);
}

#[test]
fn a_job_that_is_killed_beside_others_runs_alone_once() {
    let mut harness = Harness::start(jobs(20, 0), 0, None);
    harness.end(3, JobEnd::Killed);
    assert_eq!(harness.running_jobs(), [0, 1, 2]);
    while !harness.running_jobs().contains(&3) {
        assert!(harness.running.len() <= 3);
        harness.end(harness.running[0].job, SUCCESS);
    }
    assert_eq!(harness.running_jobs(), [3]);
    assert!(harness.launched.len() < 10);
    harness.end(3, JobEnd::Killed);
    assert_eq!(harness.running.len(), 4);
    assert_eq!(harness.run_to_end(|_| SUCCESS).failed, 1);
    assert_eq!(harness.notices(), [Notice::RetryingAlone(JobIndex(3))]);
}

#[test]
fn an_idle_scheduler_takes_more_jobs_and_failed_ones_again() {
    let mut harness = Harness::start(jobs(2, 0), 0, None);
    harness.run_to_end(|launch| if launch.job == 0 { SUCCESS } else { FAILURE });
    let mut more = jobs(2, 0);
    more[0].needs = vec![JobIndex(0)];
    more[1].needs = vec![JobIndex(1), JobIndex(2)];
    harness.add(more);
    assert_eq!(harness.run_to_end(|_| SUCCESS).blocked, 1);
    harness.scheduler.requeue(JobIndex(1));
    harness.send(Event::Tick);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, 4);
}

#[test]
fn a_hundred_thousand_jobs_are_scheduled_in_near_linear_time() {
    const COUNT: usize = 100_000;
    let mut specs = jobs(COUNT, 0);
    for (index, spec) in specs.iter_mut().enumerate() {
        spec.group = index / 2;
        spec.resources.gpus = [0, 1, 2][spec.group % 3];
    }
    specs[COUNT - 1].needs = (0..COUNT - 1).map(JobIndex).collect();
    let started = Instant::now();
    let mut harness = Harness::start(specs, 4, None);
    assert_eq!(harness.run_to_end(|_| SUCCESS).done, COUNT);
    // The run takes seconds. One pass over the jobs for each event would take many minutes.
    assert!(started.elapsed() < Duration::from_secs(120));
}
