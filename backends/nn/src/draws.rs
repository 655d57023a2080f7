//! Random numbers by name. A draw depends on the seed and on what it is for, never on how many
//! came before it, so a resumed training continues exactly.

use crate::kernels::Mask;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

/// A path of purposes under a seed, such as epoch 3, step 17, layer 5.
#[derive(Clone, Copy, Debug)]
pub struct Draws(u64);

impl Draws {
    pub fn new(seed: u64) -> Self {
        Self(0).mix(seed)
    }

    /// The draws for one purpose within this one.
    pub fn of(self, purpose: &str) -> Self {
        purpose
            .bytes()
            .fold(self, |draws, byte| draws.mix(byte.into()))
            .mix(0)
    }

    /// The draws for one of several things of a kind.
    pub fn nth(self, kind: &str, index: usize) -> Self {
        self.of(kind).mix(index as u64)
    }

    pub fn mask(self, rate: f64) -> Mask {
        Mask::new(self.0, rate)
    }

    pub fn generator(self) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.0)
    }

    /// A 32-bit seed for another generator.
    pub fn seed_u32(self) -> u32 {
        self.0 as u32
    }

    /// SplitMix64's step.
    fn mix(self, value: u64) -> Self {
        let mut bits = (self.0 ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }
}
