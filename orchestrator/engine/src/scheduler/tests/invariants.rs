//! Checks the scheduler's guarantees on random sweeps and random events.

use std::collections::HashSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const GPU_GIB: [u64; 4] = [24, 24, 24, 8];

/// Random jobs that are to be added after `existing` others.
fn random_jobs(random: &mut StdRng, existing: usize) -> Vec<JobSpec> {
    let mut specs = jobs(random.random_range(1..20), 0);
    for (index, spec) in (existing..).zip(&mut specs) {
        spec.group = random.random_range(0..8);
        spec.retries = random.random_range(0..2);
        spec.resources = JobResources {
            gpus: random.random_range(0..4),
            excluded_gpus: Vec::new(),
            gpu_memory: GpuMemory::Declared(random.random_range(1..24) * GIB),
            cpus: Some(random.random_range(1..=CORES)).filter(|_| random.random_bool(0.3)),
            min_threads: random.random_range(1..3),
            memory: Some(random.random_range(1..=MEMORY)).filter(|_| random.random_bool(0.3)),
        };
        if random.random_bool(0.3) {
            spec.resources.gpu_memory = GpuMemory::Whole;
            spec.resources.excluded_gpus = vec![GpuIndex(0)];
        }
        if index > 0 && random.random_bool(0.3) {
            spec.needs = vec![JobIndex(random.random_range(0..index))];
        }
    }
    specs
}

/// Asserts that the running jobs have what they asked for, and add up to no more than there is.
fn check_running(harness: &Harness, specs: &[JobSpec], done: &HashSet<usize>) {
    let mut seen = HashSet::new();
    let mut gpu_bytes = [0; GPU_GIB.len()];
    let mut memory = 0;
    let mut cores = 0;
    let mut has_declared_cores = false;
    for launch in &harness.running {
        let JobSpec {
            needs, resources, ..
        } = &specs[launch.job];
        assert!(seen.insert(launch.job) && !done.contains(&launch.job));
        assert!(needs.iter().all(|need| done.contains(&need.0)));
        assert_eq!(launch.gpus.len(), resources.gpus as usize);
        assert!(launch.gpus.is_sorted_by(|a, b| a < b));
        assert!(resources.cpus.is_none_or(|cpus| cpus == launch.threads));
        for &gpu in &launch.gpus {
            assert!(!resources.excluded_gpus.contains(&GpuIndex(gpu)));
            gpu_bytes[gpu] += match launch.gpu_memory {
                MemoryRequest::Whole => GPU_GIB[gpu] * GIB,
                MemoryRequest::Bytes(bytes) => bytes,
            };
            assert!(gpu_bytes[gpu] <= GPU_GIB[gpu] * GIB);
        }
        let busy = if resources.gpus > 0 {
            resources.min_threads
        } else {
            1
        };
        cores += resources.cpus.unwrap_or(1).max(busy);
        memory += resources.memory.unwrap_or(0);
        has_declared_cores |= resources.cpus.is_some();
    }
    assert!(memory <= MEMORY);
    assert!(cores <= CORES || !has_declared_cores);
}

fn run_random_sweep(random: &mut StdRng) {
    let mut specs = random_jobs(random, 0);
    let max_jobs = Some(random.random_range(1..6)).filter(|_| random.random_bool(0.5));
    let mut harness = Harness::on(specs.clone(), &GPU_GIB.map(|gib| (gib, 0)), max_jobs);
    let healthy_reading = harness.reading.clone();
    let mut done = HashSet::new();
    while !harness.scheduler.is_idle() {
        check_running(&harness, &specs, &done);
        assert!(max_jobs.is_none_or(|max| harness.running.len() <= max));
        if harness.running.is_empty() {
            // Only a lost or removed GPU may keep an empty host waiting.
            harness.reading.clone_from(&healthy_reading);
            for gpu in 0..GPU_GIB.len() {
                harness.send(Event::AddGpu(GpuIndex(gpu)));
            }
            assert!(!harness.running.is_empty() || harness.scheduler.is_idle());
            continue;
        }
        let job = harness.running[random.random_range(0..harness.running.len())].job;
        let any_job = JobIndex(random.random_range(0..specs.len()));
        let gpu = GpuIndex(random.random_range(0..GPU_GIB.len()));
        harness.now += 1.0;
        match random.random_range(0..30) {
            0 => harness.send(Event::Cancel(any_job)),
            1 => harness.send(Event::Retry(Some(any_job))),
            2 => harness.send(Event::RemoveGpu { gpu, evict: false }),
            3 => harness.reading[gpu.0] = None,
            4 => harness.reading.clone_from(&healthy_reading),
            5 if specs.len() < 60 => {
                let more = random_jobs(random, specs.len());
                specs.extend_from_slice(&more);
                harness.add(more);
            }
            6 => harness.end(job, JobEnd::RunnerDied),
            7 => harness.end(job, JobEnd::GpuFull),
            8 => harness.end(job, JobEnd::Preempted),
            9 => harness.end(job, JobEnd::Killed),
            10 => harness.end(job, JobEnd::Failed(FailureCause::OutOfMemory)),
            11..19 => harness.end(job, FAILURE),
            _ => {
                done.insert(job);
                harness.end(job, SUCCESS);
            }
        }
    }
    let progress = harness.progress();
    assert_eq!((progress.done, progress.total()), (done.len(), specs.len()));
    if harness.scheduler.halt().is_none() {
        assert_eq!(progress.waiting, []);
        assert!((0..specs.len()).all(|job| harness.scheduler.is_settled(JobIndex(job))));
    }
}

#[test]
fn random_sweeps_stay_within_the_host_and_end() {
    for seed in 0..500 {
        // Captured output is shown on failure, where the last line names the seed.
        println!("seed {seed}");
        run_random_sweep(&mut StdRng::seed_from_u64(seed));
    }
}
