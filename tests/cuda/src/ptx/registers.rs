//! A warp's registers. Literals and special registers get registers too, so that an instruction
//! reads all its operands in one way.

use std::collections::HashMap;

use super::scalar::Scalar;
use super::{LANES, Mask};

/// 32 bits of each lane. Operations on whole slots compile to the host's vector instructions.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Slot([u32; LANES]);

#[derive(Clone, Copy, Debug)]
pub struct Register {
    slot: usize,
    /// Whether it has 64 bits. The upper half is then in the next slot.
    pub wide: bool,
}

/// A predicate register as a guard or operand, perhaps with a `!`.
#[derive(Clone, Copy, Debug)]
pub struct Predicate {
    pub register: Register,
    pub negated: bool,
}

/// `%tid`, `%ctaid`, `%ntid` and `%nctaid` with their axis, and `%laneid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialRegister {
    ThreadIndex(usize),
    BlockIndex(usize),
    BlockSize(usize),
    GridSize(usize),
    Lane,
}

impl SpecialRegister {
    /// The special register with a name such as `%tid.x`, if it is implemented.
    pub fn parse(name: &str) -> Option<Self> {
        if name == "%laneid" {
            return Some(Self::Lane);
        }
        let (vector, axis) = name.split_once('.')?;
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        match vector {
            "%tid" => Some(Self::ThreadIndex(axis)),
            "%ctaid" => Some(Self::BlockIndex(axis)),
            "%ntid" => Some(Self::BlockSize(axis)),
            "%nctaid" => Some(Self::GridSize(axis)),
            _ => None,
        }
    }
}

/// The registers that a kernel uses.
#[derive(Default)]
pub struct RegisterLayout {
    slots: usize,
    constants: HashMap<u64, Register>,
    pub special: Vec<(Register, SpecialRegister)>,
}

impl RegisterLayout {
    pub fn add(&mut self, wide: bool) -> Register {
        let slot = self.slots;
        self.slots += if wide { 2 } else { 1 };
        Register { slot, wide }
    }

    /// A register that holds these bits in every lane.
    pub fn constant(&mut self, bits: u64) -> Register {
        if let Some(&register) = self.constants.get(&bits) {
            return register;
        }
        let register = self.add(true);
        self.constants.insert(bits, register);
        register
    }

    pub fn add_special(&mut self, special: SpecialRegister) -> Register {
        let register = self.add(false);
        self.special.push((register, special));
        register
    }

    /// Registers for one warp. All but the constants hold a NaN.
    pub fn allocate(&self) -> Registers {
        let mut registers = Registers(vec![Slot([u32::MAX; LANES]); self.slots]);
        for (&bits, &register) in &self.constants {
            registers.write(register, [bits; LANES], Mask::MAX);
        }
        registers
    }
}

/// One value for each lane. Unlike `array::from_fn`, this is always inlined and so vectorised.
#[inline(always)]
pub fn per_lane<T: Scalar>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::from_register(0); LANES];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

/// The lanes for which `test` holds.
#[inline(always)]
pub fn lanes_where(test: impl Fn(usize) -> bool) -> Mask {
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= Mask::from(test(lane)) << lane;
    }
    mask
}

pub struct Registers(Vec<Slot>);

impl Registers {
    /// The register's value in every lane.
    #[inline(always)]
    pub fn read<T: Scalar>(&self, register: Register) -> [T; LANES] {
        let low = &self.0[register.slot].0;
        if T::WIDE && register.wide {
            let high = &self.0[register.slot + 1].0;
            per_lane(|lane| T::from_register(u64::from(low[lane]) | u64::from(high[lane]) << 32))
        } else {
            per_lane(|lane| T::from_register(low[lane].into()))
        }
    }

    /// Writes the lanes of `mask`. A value that is narrower than the register is extended.
    #[inline(always)]
    pub fn write<T: Scalar>(&mut self, register: Register, values: [T; LANES], mask: Mask) {
        let low = per_lane(|lane| values[lane].to_register() as u32);
        self.write_slot(register.slot, low, mask);
        if register.wide {
            let high = per_lane(|lane| (values[lane].to_register() >> 32) as u32);
            self.write_slot(register.slot + 1, high, mask);
        }
    }

    /// Writes `values` to a 32-bit slot, in the lanes of `mask` only.
    #[inline(always)]
    fn write_slot(&mut self, slot: usize, values: [u32; LANES], mask: Mask) {
        let old = &mut self.0[slot].0;
        if mask == Mask::MAX {
            *old = values;
        } else {
            *old = per_lane(|lane| {
                let selected = (mask >> lane & 1).wrapping_neg();
                values[lane] & selected | old[lane] & !selected
            });
        }
    }

    /// The lanes in which the predicate holds.
    #[inline(always)]
    pub fn predicate(&self, predicate: Predicate) -> Mask {
        let values = &self.0[predicate.register.slot].0;
        let mask = lanes_where(|lane| values[lane] & 1 == 1);
        if predicate.negated { !mask } else { mask }
    }
}
