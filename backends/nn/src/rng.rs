//! Splittable random keys, as in JAX. A random number depends on the seed and on what it is used
//! for, never on how many were drawn before, so a resumed training continues exactly.

use crate::kernels::DropoutMask;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

/// The key of one random stream, derived from a seed along a path such as epoch 3, step 17, layer
/// 5.
#[derive(Clone, Copy, Debug)]
pub struct RngKey(u64);

impl RngKey {
    pub fn new(seed: u64) -> Self {
        Self(0).mix(seed)
    }

    /// Derives the key of the sub-stream named `purpose`.
    pub fn fold_in(self, purpose: &str) -> Self {
        purpose
            .bytes()
            .fold(self, |rng, byte| rng.mix(byte.into()))
            .mix(0)
    }

    /// Derives the key of one of several numbered sub-streams, such as `("epoch", 3)`.
    pub fn fold_in_index(self, kind: &str, index: usize) -> Self {
        self.fold_in(kind).mix(index as u64)
    }

    /// A dropout mask that drops the fraction `rate` of the elements.
    pub fn dropout_mask(self, rate: f64) -> DropoutMask {
        DropoutMask::new(self.0, rate)
    }

    /// A generator of this stream's numbers.
    pub fn generator(self) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.0)
    }

    /// A 32-bit seed for another generator.
    pub fn seed_u32(self) -> u32 {
        self.0 as u32
    }

    /// Hashes `value` into the key with one step of SplitMix64.
    fn mix(self, value: u64) -> Self {
        let mut bits = (self.0 ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }
}
