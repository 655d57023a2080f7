//! The diffusion's random numbers. Each job has its own, so none depends on its batch.

use crate::baselines::{Batch, Case};
use nn::draws::Draws;
use nn::parameters::Init;
use nn::pass::Pass;
use rand::RngExt;

/// What a draw is for. All but the first are a sequence of standard normal values.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// One uniform value below 1, for the time at which the score loss is taken.
    Time,
    /// What the score loss adds to the target and to the condition.
    Loss,
    /// Where the sampler starts.
    Start,
    /// What the sampler adds to the condition at this step.
    Condition(usize),
    /// What it adds to the sequence after this step.
    Step(usize),
}

/// One job's target, and the batch that it is in.
#[derive(Clone, Copy)]
pub struct Drawer<'a> {
    pub batch: &'a Batch,
    pub job: Case,
    pub target: usize,
}

/// A source of the diffusion's random numbers.
pub trait Noise: Send + Sync {
    fn fill(&self, pass: &Pass, drawer: Drawer, purpose: Purpose, values: &mut [f32]);
}

/// Draws by the step in training, and by the run's seed in evaluation, where a sample therefore
/// gets the same in every epoch.
pub struct Seeded(pub u64);

impl Noise for Seeded {
    fn fill(&self, pass: &Pass, drawer: Drawer, purpose: Purpose, values: &mut [f32]) {
        let Drawer { batch, job, target } = drawer;
        let draws = (pass.draws.unwrap_or(Draws::new(self.0)))
            .nth("diffusion in split", batch.splits[job.row] as usize)
            .nth("sample", batch.samples[job.row])
            .nth("pattern", job.key.index())
            .nth("target", target);
        let draws = match purpose {
            Purpose::Time => return values.fill(draws.of("time").generator().random()),
            Purpose::Loss => draws.of("loss"),
            Purpose::Start => draws.of("start"),
            Purpose::Condition(step) => draws.nth("condition", step),
            Purpose::Step(step) => draws.nth("step", step),
        };
        Init::Normal(1.0).fill(values, draws);
    }
}
