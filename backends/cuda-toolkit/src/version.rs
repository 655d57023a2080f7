//! Version numbers, and which CUDA releases support which GPUs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The oldest driver and libraries that the trainer works with.
pub const MIN_CUDA: Version = Version::new(12, 0);

/// The oldest compute capability with bf16 tensor cores (Ampere).
pub const MIN_BF16_CAPABILITY: Version = Version::new(8, 0);

/// A CUDA release such as 12.4, or a compute capability such as 8.9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
}

impl Version {
    pub const fn new(major: i32, minor: i32) -> Self {
        Self { major, minor }
    }

    /// Decodes CUDA's integer form, in which 12.8 is 12080.
    pub(crate) fn from_number(number: i32) -> Self {
        Self::new(number / 1000, number % 1000 / 10)
    }

    /// A compute capability as NVIDIA's compilers name it, such as `sm_89`.
    pub fn sm(self) -> String {
        format!("sm_{}{}", self.major, self.minor)
    }

    /// Whether this CUDA release supports a GPU. A GPU newer than all those listed here is
    /// assumed to need a release newer than 13.0.
    pub(crate) fn supports(self, capability: Version) -> bool {
        match (capability.major, capability.minor) {
            (..5, _) => false,
            (..7, _) | (7, ..5) => self.major < 13,
            (..10, _) => true,
            (10, 0 | 1) | (12, 0) => self >= Self::new(12, 8),
            (10, 3) | (12, 1) => self >= Self::new(12, 9),
            (11, 0) => self >= Self::new(13, 0),
            _ => self > Self::new(13, 0),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
