//! A warp: 32 lanes that execute each instruction together, unless a branch has divided them.

use anyhow::{Context, Result, bail};

use crate::counters::Work;
use crate::launch::coordinates;
use crate::memory::{GlobalMemory, POISON};
use crate::ptx::{
    Action, AsyncCopies, Instruction, Kernel, LANES, Mask, Registers, SpecialRegister, lanes,
};
use crate::shared_memory::SharedMemory;

/// What the warps of a block have in common.
pub struct Block<'a> {
    pub global: &'a mut GlobalMemory,
    pub shared: SharedMemory,
    pub params: &'a mut [u8],
    pub work: Work,
}

/// Where a warp is in its launch.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub grid_size: [u32; 3],
    pub block_size: [u32; 3],
    pub block_index: [u32; 3],
    /// The index of lane 0 among the block's threads.
    pub first_thread: u32,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    pc: usize,
    mask: Mask,
    /// Whether the lanes are at an instruction that other lanes must also reach.
    blocked: bool,
}

pub struct Warp {
    pub registers: Registers,
    /// Each lane's local memory.
    pub local: [Vec<u8>; LANES],
    pub copies: AsyncCopies,
    /// The lanes that have not exited.
    live: Mask,
    /// The live lanes that are not running.
    paths: Vec<Path>,
    first_thread: u32,
}

impl Warp {
    pub fn new(kernel: &Kernel) -> Self {
        Self {
            registers: kernel.registers.allocate(),
            local: std::array::from_fn(|_| vec![POISON; kernel.local_bytes]),
            copies: AsyncCopies::default(),
            live: 0,
            paths: Vec::new(),
            first_thread: 0,
        }
    }

    /// Puts the first `threads` lanes, or all, at the start of the kernel.
    pub fn start(&mut self, kernel: &Kernel, position: Position, threads: u32) {
        self.live = Mask::MAX >> (LANES as u32).saturating_sub(threads);
        self.first_thread = position.first_thread;
        self.copies = AsyncCopies::default();
        self.suspend(0, self.live, false);
        for &(register, special) in &kernel.registers.special {
            let values = match special {
                SpecialRegister::ThreadIndex(axis) => std::array::from_fn(|lane| {
                    let thread = u64::from(position.first_thread) + lane as u64;
                    coordinates(thread, position.block_size)[axis]
                }),
                SpecialRegister::BlockIndex(axis) => [position.block_index[axis]; LANES],
                SpecialRegister::BlockSize(axis) => [position.block_size[axis]; LANES],
                SpecialRegister::GridSize(axis) => [position.grid_size[axis]; LANES],
                SpecialRegister::Lane => std::array::from_fn(|lane| lane as u32),
            };
            self.registers.write(register, values, Mask::MAX);
        }
    }

    pub fn has_exited(&self) -> bool {
        self.live == 0
    }

    /// Runs until all lanes have exited or passed into the block's next barrier.
    pub fn run_to_barrier(&mut self, kernel: &Kernel, block: &mut Block) -> Result<()> {
        block.shared.start_warp();
        while let Some(path) = self.next_path(kernel)? {
            if self.run_path(kernel, block, path)? {
                break;
            }
        }
        Ok(())
    }

    /// The path that is furthest behind runs first, so that lanes meet again after a branch.
    fn next_path(&mut self, kernel: &Kernel) -> Result<Option<Path>> {
        let ready = (0..self.paths.len()).filter(|&index| !self.paths[index].blocked);
        if let Some(index) = ready.min_by_key(|&index| self.paths[index].pc) {
            return Ok(Some(self.paths.swap_remove(index)));
        }
        match self.paths.first() {
            None => Ok(None),
            Some(path) => bail!(
                "{}: deadlock: lanes {:#010x} wait here for lanes that wait elsewhere",
                self.location(&kernel.instructions[path.pc]),
                path.mask
            ),
        }
    }

    /// Sets lanes aside at `pc`, together with any that are there already.
    fn suspend(&mut self, pc: usize, mask: Mask, blocked: bool) {
        if mask == 0 {
            return;
        }
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            Some(path) => {
                path.mask |= mask;
                path.blocked = false;
            }
            None => self.paths.push(Path { pc, mask, blocked }),
        }
    }

    /// Runs some lanes until they divide, meet others or stop. Returns whether they reached a barrier.
    fn run_path(&mut self, kernel: &Kernel, block: &mut Block, path: Path) -> Result<bool> {
        let Path { mut pc, mask, .. } = path;
        let ahead = self
            .paths
            .iter()
            .map(|other| other.pc)
            .filter(|&other| other > pc);
        let meeting_point = ahead.min();
        while Some(pc) != meeting_point {
            let instruction = &kernel.instructions[pc];
            let active = self.active_lanes(instruction, mask);
            if self.awaited_lanes(instruction, active) & !mask != 0 {
                self.suspend(pc, mask, true);
                return Ok(false);
            }
            block.work.instructions += 1;
            pc += 1;
            if active == 0 {
                continue;
            }
            match &instruction.action {
                Action::Execute(operation) => {
                    operation(self, block, active).with_context(|| self.location(instruction))?;
                }
                &Action::Branch(target) => {
                    self.suspend(target, active, false);
                    self.suspend(pc, mask & !active, false);
                    return Ok(false);
                }
                Action::Exit => {
                    self.live &= !active;
                    // Nothing waits for a lane that has exited.
                    for path in &mut self.paths {
                        path.blocked = false;
                    }
                    self.suspend(pc, mask & !active, false);
                    return Ok(false);
                }
                Action::Barrier => {
                    self.suspend(pc, mask, false);
                    return Ok(true);
                }
            }
        }
        self.suspend(pc, mask, false);
        Ok(false)
    }

    /// The lanes of `mask` for which the instruction's guard predicate holds.
    fn active_lanes(&self, instruction: &Instruction, mask: Mask) -> Mask {
        match instruction.guard {
            Some(guard) => mask & self.registers.predicate(guard),
            None => mask,
        }
    }

    /// The lanes that must be at a `.sync` instruction before it can execute.
    fn awaited_lanes(&self, instruction: &Instruction, active: Mask) -> Mask {
        let Some(member_mask) = instruction.member_mask else {
            return 0;
        };
        let members = self.registers.read::<u32>(member_mask);
        lanes(active).fold(0, |all, lane| all | members[lane]) & self.live
    }

    /// Whether `mask` has every lane that has not exited.
    pub fn is_whole_warp(&self, mask: Mask) -> bool {
        mask == self.live
    }

    #[cold]
    fn location(&self, instruction: &Instruction) -> String {
        let warp = self.first_thread / LANES as u32;
        format!("warp {warp}, {}", instruction.source)
    }
}
