use std::collections::{HashMap, HashSet, VecDeque};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const GIB: u64 = 1 << 30;
const WORKED: End = End::Succeeded(Measure {
    seconds: 1.0,
    gpu_memory: None,
});
const DIED: End = End::Failed(Cause::Error);

fn tasks(count: usize, gpus: u32) -> Vec<Task> {
    let task = |kind| Task {
        needs: Vec::new(),
        stage: 0,
        kind,
        cost: 1.0,
        gpus,
        excluded_cards: Vec::new(),
        min_threads: 1,
        memory: Memory::Measured,
        retries: 0,
        before: Before::Untried,
    };
    (0..count).map(task).collect()
}

/// Plays the coordinator on a machine with 4 cores, whose cards never show our own jobs.
struct Bench {
    scheduler: Scheduler,
    loads: Vec<Option<Load>>,
    now: f64,
    running: VecDeque<Launch>,
    launched: Vec<Launch>,
    others: Vec<Action>,
}

impl Bench {
    fn start(tasks: Vec<Task>, cards: usize, jobs: Option<usize>) -> Self {
        Self::on(tasks, &vec![(24, 0); cards], jobs)
    }

    /// Each card is given by its GiB, and those that a stranger holds.
    fn on(tasks: Vec<Task>, cards: &[(u64, u64)], jobs: Option<usize>) -> Self {
        let load = |&(memory, foreign): &(u64, u64)| {
            Some(Load {
                memory: Some(memory * GIB),
                foreign: foreign * GIB,
                ..Load::default()
            })
        };
        let loads = cards.iter().map(load).collect();
        let limits = Limits {
            jobs,
            cores: 4,
            fail_fast: false,
        };
        let scheduler = Scheduler::new(tasks, &vec![Standing::InUse; cards.len()], limits);
        let (running, launched, others) = Default::default();
        let mut bench = Self {
            scheduler,
            loads,
            now: 0.0,
            running,
            launched,
            others,
        };
        bench.send(Event::Tick);
        bench
    }

    fn send(&mut self, event: Event) {
        for event in [event, Event::Loads(self.loads.clone())] {
            for action in self.scheduler.step(event, self.now) {
                match action {
                    Action::Launch(launch) => {
                        self.launched.push(launch.clone());
                        self.running.push_back(launch);
                    }
                    other => self.others.push(other),
                }
            }
        }
    }

    fn end(&mut self, job: usize, end: End) {
        self.running.retain(|launch| launch.job != job);
        self.send(Event::Ended(job, end));
    }

    fn run_out(&mut self, end: impl Fn(&Launch) -> End) -> Outlook {
        while let Some(launch) = self.running.front().cloned() {
            self.end(launch.job, end(&launch));
        }
        assert!(self.scheduler.is_over());
        self.outlook()
    }

    fn outlook(&self) -> Outlook {
        self.scheduler.outlook(self.now, &HashMap::new())
    }

    fn order(&self) -> Vec<usize> {
        self.launched.iter().map(|launch| launch.job).collect()
    }
}

#[test]
fn a_lone_job_gets_every_core_and_several_split_them() {
    let mut tasks = tasks(3, 0);
    tasks[1..].iter_mut().for_each(|task| task.needs = vec![0]);
    let mut bench = Bench::start(tasks, 0, None);
    bench.run_out(|_| WORKED);
    let threads: Vec<_> = bench.launched.iter().map(|launch| launch.threads).collect();
    assert_eq!(threads, [4, 2, 2]);
}

#[test]
fn cpu_jobs_leave_cores_to_a_gpu_worker() {
    let mut tasks = tasks(7, 0);
    tasks[6].gpus = 1;
    tasks[6].min_threads = 2;
    let mut bench = Bench::start(tasks, 1, None);
    let threads = |launch: &Launch| (launch.cards.len(), launch.threads);
    let launched: Vec<_> = bench.launched.iter().map(threads).collect();
    assert_eq!(launched, [(0, 1), (0, 1), (1, 2)]);
    bench.run_out(|_| WORKED);
    assert_eq!(bench.outlook().done, 7);
}

#[test]
fn gpu_workers_on_every_core_leave_room_for_one_cpu_job() {
    let mut tasks = tasks(6, 0);
    for task in &mut tasks[..4] {
        (task.gpus, task.min_threads) = (1, 2);
    }
    let bench = Bench::start(tasks, 4, None);
    let on_cpu = bench
        .launched
        .iter()
        .filter(|launch| launch.cards.is_empty());
    assert_eq!((bench.launched.len(), on_cpu.count()), (5, 1));
}

#[test]
fn a_job_never_gets_a_card_that_it_excludes() {
    let mut tasks = tasks(6, 1);
    for task in &mut tasks[..3] {
        task.excluded_cards = vec![0];
    }
    let mut bench = Bench::start(tasks, 2, None);
    bench.run_out(|_| WORKED);
    assert_eq!(bench.outlook().done, 6);
    let on_old_card = bench.launched.iter().filter(|launch| launch.cards == [0]);
    let jobs: Vec<usize> = on_old_card.map(|launch| launch.job).collect();
    assert!(
        !jobs.is_empty() && jobs.iter().all(|&job| job >= 3),
        "{jobs:?}"
    );
}

#[test]
fn a_failure_blocks_its_dependants_until_it_is_retried() {
    let mut tasks = tasks(4, 0);
    (tasks[1].needs, tasks[2].needs) = (vec![0], vec![1]);
    let mut bench = Bench::start(tasks, 0, None);
    let outlook = bench.run_out(|launch| if launch.job == 0 { DIED } else { WORKED });
    assert_eq!((outlook.done, outlook.failed, outlook.blocked), (1, 1, 2));
    bench.send(Event::Retry(None));
    assert_eq!(bench.run_out(|_| WORKED).done, 4);
}

#[test]
fn the_guess_orders_jobs_until_they_are_measured() {
    let mut tasks = tasks(4, 0);
    for (task, (kind, cost)) in tasks
        .iter_mut()
        .zip([(0, 1.0), (0, 1.0), (1, 5.0), (1, 5.0)])
    {
        (task.kind, task.cost) = (kind, cost);
    }
    let mut bench = Bench::start(tasks, 0, Some(1));
    let seconds = |job| if job < 2 { 60.0 } else { 10.0 };
    bench.run_out(|launch| {
        End::Succeeded(Measure {
            seconds: seconds(launch.job),
            gpu_memory: None,
        })
    });
    assert_eq!(bench.order(), [2, 0, 1, 3]);
}

#[test]
fn time_left_follows_the_measured_rate() {
    let mut bench = Bench::start(tasks(7, 0), 0, Some(2));
    assert_eq!(bench.outlook().seconds_left, None);
    bench.now = 10.0;
    for job in [0, 1] {
        bench.end(
            job,
            End::Succeeded(Measure {
                seconds: 10.0,
                gpu_memory: None,
            }),
        );
    }
    bench.now = 15.0;
    // Two jobs are half done and three are to come, on two slots.
    assert_eq!(bench.outlook().seconds_left, Some(20.0));
}

#[test]
fn a_card_that_still_reads_empty_is_not_given_out_twice() {
    let mut declared = tasks(5, 1);
    declared
        .iter_mut()
        .for_each(|task| task.memory = Memory::Declared(10 * GIB));
    assert_eq!(Bench::start(declared, 1, None).running.len(), 2);
    assert_eq!(Bench::start(tasks(5, 1), 2, None).running.len(), 2);
}

#[test]
fn a_decoder_never_shares_however_small_it_was() {
    let mut tasks = tasks(4, 1);
    tasks
        .iter_mut()
        .for_each(|task| (task.kind, task.memory) = (0, Memory::Whole));
    let mut bench = Bench::start(tasks, 1, None);
    bench.end(
        0,
        End::Succeeded(Measure {
            seconds: 1.0,
            gpu_memory: Some(GIB),
        }),
    );
    assert_eq!(bench.running.len(), 1);
}

#[test]
fn two_bad_cards_do_not_clear_each_other() {
    let mut bench = Bench::start(tasks(30, 1), 3, None);
    let outlook = bench.run_out(|launch| if launch.cards == [1] { WORKED } else { DIED });
    assert_eq!(outlook.done, 30);
    assert_eq!(
        [0, 2].map(|card| bench.scheduler.standing(card)),
        [Standing::SetAside; 2]
    );
}

#[test]
fn a_card_comes_back_when_its_victims_fail_elsewhere_too() {
    let mut bench = Bench::start(tasks(20, 1), 2, None);
    let outlook = bench.run_out(|launch| {
        if [0, 2, 4].contains(&launch.job) {
            DIED
        } else {
            WORKED
        }
    });
    assert_eq!((outlook.done, outlook.failed), (17, 3));
    let told = [Notice::SetAside(0), Notice::Reinstated(0)].map(Action::Tell);
    assert!(
        told.iter().all(|notice| bench.others.contains(notice)),
        "{:?}",
        bench.others
    );
}

#[test]
fn a_bad_card_loses_no_job_of_a_short_sweep_either() {
    let mut bench = Bench::start(tasks(2, 1), 2, None);
    assert_eq!(
        bench
            .run_out(|launch| if launch.cards == [0] { DIED } else { WORKED })
            .done,
        2
    );
}

#[test]
fn the_only_card_that_is_free_is_not_set_aside() {
    let mut bench = Bench::on(tasks(10, 1), &[(24, 0), (24, 20)], None);
    assert_eq!(
        bench
            .run_out(|launch| if launch.job < 4 { DIED } else { WORKED })
            .done,
        6
    );
}

#[test]
fn jobs_that_fit_only_one_card_never_wait_for_another() {
    let mut tasks = tasks(12, 1);
    tasks[..6]
        .iter_mut()
        .for_each(|task| task.memory = Memory::Declared(20 * GIB));
    let mut bench = Bench::on(tasks, &[(24, 0), (12, 0)], None);
    let outlook = bench.run_out(|launch| if launch.job < 6 { DIED } else { WORKED });
    assert_eq!((outlook.done, outlook.failed), (6, 6));
    assert!(
        bench
            .launched
            .iter()
            .all(|launch| launch.job >= 6 || launch.cards == [0])
    );
}

#[test]
fn any_run_of_events_ends_with_no_job_done_twice() {
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut tasks = tasks(random.random_range(1..40), 0);
        for (job, task) in tasks.iter_mut().enumerate() {
            (task.gpus, task.retries) = (random.random_range(0..3), random.random_range(0..2));
            task.memory = Memory::Declared(random.random_range(1..24) * GIB);
            task.needs
                .extend((job > 0 && random.random_bool(0.3)).then(|| random.random_range(0..job)));
        }
        let (count, limit) = (tasks.len(), random.random_range(1..6));
        let mut bench = Bench::on(tasks, &[(24, 0), (24, 0), (8, 0)], Some(limit));
        let mut done = HashSet::new();
        while !bench.running.is_empty() {
            assert!(
                bench.running.len() <= limit
                    && bench
                        .running
                        .iter()
                        .all(|launch| !done.contains(&launch.job))
            );
            let job = bench.running[random.random_range(0..bench.running.len())].job;
            match random.random_range(0..12) {
                0 => bench.send(Event::Cancel(random.random_range(0..count))),
                1 => bench.send(Event::Retry(Some(random.random_range(0..count)))),
                2 => bench.end(job, End::Lost),
                3 => bench.end(job, End::NoRoom),
                4 => bench.end(job, End::Failed(Cause::OutOfMemory)),
                5..9 => bench.end(job, DIED),
                _ => {
                    done.insert(job);
                    bench.end(job, WORKED);
                }
            }
        }
        assert!(bench.scheduler.is_over(), "seed {seed} hangs");
        assert_eq!(
            (bench.outlook().done, bench.outlook().total()),
            (done.len(), count)
        );
    }
}

#[test]
fn a_broken_start_does_not_stop_the_rest() {
    let mut bench = Bench::start(tasks(100, 0), 0, Some(1));
    assert_eq!(
        bench
            .run_out(|launch| if launch.job < 90 { DIED } else { WORKED })
            .done,
        10
    );
}

#[test]
fn failing_everywhere_stops_early_on_any_pool() {
    for (cards, gpus) in [(0, 0), (1, 1), (4, 1)] {
        let mut bench = Bench::start(tasks(500, gpus), cards, None);
        bench.run_out(|_| DIED);
        assert_eq!(bench.scheduler.halt(), Some(Halt::Hopeless));
        assert!(
            bench.launched.len() < 20,
            "{} launches",
            bench.launched.len()
        );
    }
}

#[test]
fn a_job_that_keeps_running_lifts_the_pause() {
    let mut bench = Bench::start(tasks(100, 0), 0, Some(2));
    while let Some(launch) = bench.running.get(1).cloned() {
        bench.end(launch.job, DIED);
    }
    assert!(
        bench
            .outlook()
            .waiting
            .iter()
            .any(|(wait, _)| *wait == Wait::Proof)
    );
    bench.now = 60.0;
    bench.send(Event::Tick);
    assert_eq!(bench.running.len(), 2);
}

#[test]
fn orphans_take_slots_and_other_sweeps_jobs_do_not() {
    let mut tasks = tasks(5, 0);
    (tasks[0].before, tasks[1].before) = (Before::Orphaned, Before::Elsewhere);
    let mut bench = Bench::start(tasks, 0, Some(2));
    assert_eq!(bench.order(), [2]);
    bench.send(Event::Halt(Halt::Interrupted));
    assert_eq!(
        bench.others,
        [0, 2].map(|job| Action::Stop {
            job,
            at_once: false
        })
    );
}

#[test]
fn a_job_whose_runner_keeps_dying_is_given_up() {
    let mut bench = Bench::start(tasks(1, 0), 0, None);
    assert_eq!(bench.run_out(|_| End::Lost).failed, 1);
    assert_eq!(bench.launched.len(), 4);
}
