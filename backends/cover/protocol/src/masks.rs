//! Draws the modality mask of each sample. The generator is NumPy's, so the masks equal the
//! authors'.

use rand_mt::Mt;

use crate::corpus::{Split, SplitName};
use crate::modality::ModalityMask;

/// The missing rates that are evaluated.
pub const RATES: [f64; 7] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7];
/// The number of folds for the experts' out-of-fold judgments.
pub const FOLDS: usize = 5;

const RATE_SEED: u32 = 12345;
/// The batch size of the authors' data loader, whose workers take turns with the batches.
const RATE_BLOCK: usize = 32;

/// NumPy's legacy `RandomState`.
#[derive(Clone, Debug)]
pub struct RandomState(Mt);

impl RandomState {
    /// `RandomState(seed)`.
    pub fn new(seed: u32) -> Self {
        Self(Mt::new(seed))
    }

    /// The generator's next 32 bits.
    pub fn next_u32(&mut self) -> u32 {
        self.0.next_u32()
    }

    /// A number in [0, 1) with 53 random bits.
    pub fn next_f64(&mut self) -> f64 {
        let high = self.next_u32() >> 5;
        let low = self.next_u32() >> 6;
        (f64::from(high) * 2_f64.powi(26) + f64::from(low)) / 2_f64.powi(53)
    }

    /// An integer from 0 to `max`, both included.
    fn next_up_to(&mut self, max: u32) -> u32 {
        if max == 0 {
            return 0;
        }
        let mask = u32::MAX >> max.leading_zeros();
        loop {
            let value = self.next_u32() & mask;
            if value <= max {
                return value;
            }
        }
    }

    /// Shuffles in place.
    fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.next_up_to(last as u32) as usize);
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
/// The authors' data loader has `streams` workers that all start from the same seed, so each run of
/// `streams` consecutive batches gets the same masks.
pub fn at_rate(samples: usize, rate: f64, streams: usize) -> Vec<ModalityMask> {
    assert!(
        rate < 1.0,
        "at a missing rate of {rate} no modality would ever be kept"
    );
    let mut random = RandomState::new(RATE_SEED);
    let mut stream = std::iter::repeat_with(|| {
        ModalityMask::from_array(std::array::from_fn(|_| random.next_f64() >= rate))
    })
    .filter(|&mask| mask != ModalityMask::EMPTY);
    let mut masks = Vec::with_capacity(samples);
    while masks.len() < samples {
        let block: Vec<_> = stream.by_ref().take(RATE_BLOCK).collect();
        let repeated = RATE_BLOCK.saturating_mul(streams.max(1));
        masks.extend(
            block
                .iter()
                .cycle()
                .take(repeated.min(samples - masks.len())),
        );
    }
    masks
}

/// Each sample's one pattern under permanent missingness; `incomplete` leaves TAV out.
pub fn permanent(
    samples: usize,
    split: SplitName,
    mask_seed: u32,
    incomplete: bool,
) -> Vec<ModalityMask> {
    let patterns = &ModalityMask::PATTERNS[usize::from(incomplete)..];
    let mut masks: Vec<_> = patterns.iter().copied().cycle().take(samples).collect();
    let offset = match split {
        SplitName::Train => 1,
        SplitName::Valid => 2,
        SplitName::Test => 3,
        SplitName::Pool => 9,
    };
    let offset = if incomplete { offset + 50 } else { offset };
    RandomState::new(mask_seed.wrapping_mul(7919).wrapping_add(offset)).shuffle(&mut masks);
    masks
}

/// The masks of an epoch's first `visits` samples under dynamic missingness, as the authors' main
/// process draws them, or their data loader's worker number `worker`.
pub fn dynamic(visits: usize, seed: u64, epoch: usize, worker: Option<usize>) -> Vec<ModalityMask> {
    const MODULUS: u32 = (1 << 31) - 1;
    let seeded = |seed: u128| RandomState::new((seed % u128::from(MODULUS)) as u32);
    let mut random = seeded(1_000_003 * u128::from(seed) + 7919 * epoch as u128);
    if let Some(worker) = worker {
        random =
            seeded(u128::from(random.next_up_to(MODULUS - 1)) + 104_729 * (worker as u128 + 1));
    }
    let last = ModalityMask::PATTERNS.len() as u32 - 1;
    (0..visits)
        .map(|_| ModalityMask::PATTERNS[random.next_up_to(last) as usize])
        .collect()
}

/// The mask of each training sample in an epoch's `order`: the sample's fixed mask under permanent
/// missingness, and otherwise a newly drawn one.
pub fn for_epoch(train: &Split, order: &[usize], seed: u64, epoch: usize) -> Vec<ModalityMask> {
    match train.masks() {
        Some(masks) => order.iter().map(|&sample| masks[sample]).collect(),
        None => dynamic(order.len(), seed, epoch, None),
    }
}

/// Splits the training indices into the folds that an expert holds out.
pub fn folds(samples: usize, seed: u32) -> [Vec<usize>; FOLDS] {
    let mut order = RandomState::new(seed).permutation(samples).into_iter();
    std::array::from_fn(|fold| {
        let size = samples / FOLDS + usize::from(fold < samples % FOLDS);
        order.by_ref().take(size).collect()
    })
}
