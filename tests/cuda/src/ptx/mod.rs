//! PTX, from text to instructions that a warp can execute.
//!
//! `parse` splits the text into statements, and `module` reads the declarations. Each instruction
//! is then decoded once into a closure over its registers, by the file for its kind. Only what
//! NVRTC emits for orch's and burn's kernels is known; any other opcode or modifier is an error.

mod convert;
mod decoder;
mod float;
mod integer;
mod load_store;
mod module;
mod parse;
mod registers;
mod scalar;
mod warp_level;

use std::ops::Range;

use anyhow::Result;

use crate::warp::{Block, Warp};
pub(crate) use load_store::AsyncCopies;
pub use module::Module;
use registers::{Predicate, Register, RegisterLayout};
pub(crate) use registers::{Registers, SpecialRegister};

pub(crate) const LANES: usize = 32;

/// A set of lanes, one bit for each.
pub(crate) type Mask = u32;

/// The lanes of a mask, in order.
pub(crate) fn lanes(mask: Mask) -> impl Iterator<Item = usize> {
    (0..LANES).filter(move |lane| mask >> lane & 1 == 1)
}

/// A decoded `.entry`.
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the parameter space.
    pub params: Vec<Range<usize>>,
    /// The kernel's own limit on the threads of a block.
    pub(crate) max_threads: u32,
    pub(crate) static_shared_bytes: usize,
    pub(crate) local_bytes: usize,
    pub(crate) registers: RegisterLayout,
    pub(crate) instructions: Vec<Instruction>,
}

pub(crate) struct Instruction {
    pub guard: Option<Predicate>,
    /// For a `.sync` instruction, the lanes that execute it together.
    pub member_mask: Option<Register>,
    pub action: Action,
    /// The line number and text, for messages.
    pub source: String,
}

pub(crate) enum Action {
    Execute(Operation),
    /// Continues at the instruction with this index.
    Branch(usize),
    Barrier,
    Exit,
}

/// What an instruction does for the active lanes of a warp.
type Operation = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Result<()> + Send + Sync>;
