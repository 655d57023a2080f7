//! A long list of floats, which is read in place and not as one node for each float.

use super::opcode::{BINFLOAT, FRAME};

/// An opcode and its eight-byte operand.
type Instruction = [u8; 9];

/// Consecutive `BINFLOAT` instructions. `FRAME` instructions have the same length and may lie
/// between them.
#[derive(Clone, Copy, Debug)]
pub(super) struct FloatRun<'a>(&'a [Instruction]);

impl<'a> FloatRun<'a> {
    /// Splits `bytes` into the run at its start and the rest. `None` if it starts with no float.
    pub fn split_off(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (instructions, _): (&[Instruction], _) = bytes.as_chunks();
        let count = (instructions.iter())
            .take_while(|[opcode, ..]| matches!(*opcode, BINFLOAT | FRAME))
            .count();
        let floats = Self(&instructions[..count]);
        floats.values().next()?;
        Some((floats, &bytes[size_of_val(floats.0)..]))
    }

    pub fn values(self) -> impl Iterator<Item = f64> {
        let value = |&[opcode, bytes @ ..]: &Instruction| {
            (opcode == BINFLOAT).then_some(f64::from_be_bytes(bytes))
        };
        self.0.iter().filter_map(value)
    }

    /// The run's size in bytes.
    pub fn size(self) -> usize {
        size_of_val(self.0)
    }
}
