//! Which modalities each sample has. The draws are NumPy's, so the masks are the authors' own.

use rand_mt::Mt;

use crate::corpus::{Split, SplitName};
use crate::modality::ModalityMask;

/// The missing rates that are evaluated.
pub const RATES: [f64; 7] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7];
/// The number of parts for the experts' out-of-fold judgments.
pub const FOLDS: usize = 5;

const RATE_SEED: u32 = 12345;
/// The authors' loader processes take turns with blocks of this many samples.
const RATE_BLOCK: usize = 32;

/// NumPy's legacy `RandomState`.
#[derive(Clone, Debug)]
pub struct RandomState(Mt);

impl RandomState {
    /// `RandomState(seed)`.
    pub fn new(seed: u32) -> Self {
        Self(Mt::new(seed))
    }

    /// The next raw output.
    pub fn next_u32(&mut self) -> u32 {
        self.0.next_u32()
    }

    /// A number in [0, 1) with 53 random bits.
    pub fn next_f64(&mut self) -> f64 {
        let (high, low) = (self.next_u32() >> 5, self.next_u32() >> 6);
        (f64::from(high) * 2_f64.powi(26) + f64::from(low)) / 2_f64.powi(53)
    }

    /// An integer from 0 to `most`, both included.
    fn up_to(&mut self, most: u32) -> u32 {
        if most == 0 {
            return 0;
        }
        let mask = u32::MAX >> most.leading_zeros();
        loop {
            let drawn = self.next_u32() & mask;
            if drawn <= most {
                return drawn;
            }
        }
    }

    /// Shuffles in place.
    fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.up_to(last as u32) as usize);
        }
    }

    /// The numbers below `count`, shuffled.
    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut indices: Vec<_> = (0..count).collect();
        self.shuffle(&mut indices);
        indices
    }
}

/// Each test sample's pattern when a modality is missing with probability `rate`, which is below 1.
///
/// The authors' `streams` loader processes all start from one seed, so each `streams` consecutive
/// blocks get the same masks.
pub fn at_rate(samples: usize, rate: f64, streams: usize) -> Vec<ModalityMask> {
    assert!(
        rate < 1.0,
        "at a missing rate of {rate} no modality would ever be kept"
    );
    let mut random = RandomState::new(RATE_SEED);
    let mut stream = std::iter::repeat_with(|| {
        ModalityMask::from_array(std::array::from_fn(|_| random.next_f64() >= rate))
    })
    .filter(|&key| key != ModalityMask::EMPTY);
    let mut keys = Vec::with_capacity(samples);
    while keys.len() < samples {
        let block: Vec<_> = stream.by_ref().take(RATE_BLOCK).collect();
        let round = RATE_BLOCK.saturating_mul(streams.max(1));
        keys.extend(block.iter().cycle().take(round.min(samples - keys.len())));
    }
    keys
}

/// Each sample's one pattern under permanent missingness; `incomplete` leaves TAV out.
pub fn permanent(
    samples: usize,
    split: SplitName,
    mask_seed: u32,
    incomplete: bool,
) -> Vec<ModalityMask> {
    let patterns = &ModalityMask::PATTERNS[usize::from(incomplete)..];
    let mut keys: Vec<_> = patterns.iter().copied().cycle().take(samples).collect();
    let offset = match split {
        SplitName::Train => 1,
        SplitName::Valid => 2,
        SplitName::Test => 3,
        SplitName::Pool => 9,
    } + if incomplete { 50 } else { 0 };
    RandomState::new(mask_seed.wrapping_mul(7919).wrapping_add(offset)).shuffle(&mut keys);
    keys
}

/// The patterns of an epoch's first `visits` under dynamic missingness, as the authors' main
/// process draws them, or their loader process number `worker`.
pub fn dynamic(visits: usize, seed: u64, epoch: usize, worker: Option<usize>) -> Vec<ModalityMask> {
    const MODULUS: u32 = (1 << 31) - 1;
    let seeded = |seed: u128| RandomState::new((seed % u128::from(MODULUS)) as u32);
    let mut random = seeded(1_000_003 * u128::from(seed) + 7919 * epoch as u128);
    if let Some(worker) = worker {
        random = seeded(u128::from(random.up_to(MODULUS - 1)) + 104_729 * (worker as u128 + 1));
    }
    let last = ModalityMask::PATTERNS.len() as u32 - 1;
    (0..visits)
        .map(|_| ModalityMask::PATTERNS[random.up_to(last) as usize])
        .collect()
}

/// The pattern of each of an epoch's visits to the training samples: the sample's own under
/// permanent missingness, and otherwise a new one each time.
pub fn for_epoch(train: &Split, order: &[usize], seed: u64, epoch: usize) -> Vec<ModalityMask> {
    match train.masks() {
        Some(keys) => order.iter().map(|&sample| keys[sample]).collect(),
        None => dynamic(order.len(), seed, epoch, None),
    }
}

/// The training indices that each of an expert's folds predicts.
pub fn folds(samples: usize, seed: u32) -> [Vec<usize>; FOLDS] {
    let mut order = RandomState::new(seed).permutation(samples).into_iter();
    std::array::from_fn(|fold| {
        let size = samples / FOLDS + usize::from(fold < samples % FOLDS);
        order.by_ref().take(size).collect()
    })
}

pub use for_epoch as of_visits;
