//! Floats in a list, which stay in the file like the numbers of an array.

use super::opcode::{BINFLOAT, FRAME};

/// An opcode and its eight bytes.
type Instruction = [u8; 9];

/// Instructions that each push a float. The starts of frames, which are as long, fall among them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Floats<'a>(&'a [Instruction]);

impl<'a> Floats<'a> {
    /// Those that `bytes` start with, if any, and what follows them.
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

    /// Their size in the file.
    pub fn size(self) -> usize {
        size_of_val(self.0)
    }
}
