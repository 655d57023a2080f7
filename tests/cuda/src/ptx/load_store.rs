//! Loads, stores, atomics and asynchronous copies, with the checks on their addresses.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use super::registers::{Register, Registers, lanes_where, per_lane};
use super::scalar::{Scalar, Type};
use super::{LANES, Mask, Operation, lanes, parse};
use crate::memory::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW, split_address, within};
use crate::warp::{Block, Warp};

/// Modifiers that only concern caches and the order among blocks, which run one at a time here.
const HINTS: [&str; 9] = [
    "nc",
    "ca",
    "cg",
    "cs",
    "volatile",
    "relaxed",
    "gpu",
    "L2::128B",
    "L1::no_allocate",
];

/// Decodes `ld`, `st`, `atom`, `red`, `cp` or `cvta`.
pub fn decode(decoder: &mut Decoder) -> Result<Operation> {
    while decoder.take_any(&HINTS).is_some() {}
    if decoder.opcode == "cp" {
        return async_copy(decoder);
    }
    let window = take_window(decoder);
    let element = decoder.take_type()?;
    let length = match decoder.take_any(&["v2", "v4"]) {
        Some(vector) => vector[1..].parse()?,
        None => 1,
    };
    let access = Access { window, element };
    match (decoder.opcode, element.bits() / 8 * length) {
        ("cvta", _) if decoder.take("to") => decoder.unary(move |a: u64| a.wrapping_sub(window)),
        ("cvta", _) => decoder.unary(move |a: u64| a.wrapping_add(window)),
        ("atom" | "red", 4) => access.atomic_add(decoder),
        ("ld" | "st", 1) => access.transfer::<1>(decoder),
        ("ld" | "st", 2) => access.transfer::<2>(decoder),
        ("ld" | "st", 4) => access.transfer::<4>(decoder),
        ("ld" | "st", 8) => access.transfer::<8>(decoder),
        ("ld" | "st", 16) => access.transfer::<16>(decoder),
        (_, size) => bail!("not implemented for {size} bytes"),
    }
}

/// What turns an address of the instruction's state space into a generic address.
pub fn take_window(decoder: &mut Decoder) -> u64 {
    match decoder.take_any(&["global", "shared", "shared::cta", "local", "param"]) {
        Some("shared" | "shared::cta") => SHARED_WINDOW,
        Some("local") => LOCAL_WINDOW,
        Some("param") => PARAM_WINDOW,
        _ => 0,
    }
}

/// An operand such as `[%rd4+16]`.
#[derive(Clone, Copy)]
pub struct Address {
    base: Register,
    offset: u64,
    window: u64,
    /// Whether the base is a variable, so that all lanes have the same address.
    uniform: bool,
}

impl Address {
    /// Decodes the operand at `index`, which is `[base]` or `[base+offset]`.
    pub fn decode(decoder: &mut Decoder, index: usize, window: u64) -> Result<Self> {
        let text = decoder.operand(index)?.trim_matches(['[', ']']);
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        Ok(Self {
            base: decoder.names.register(base.trim())?,
            offset: parse::literal(offset.trim()).context("the offset is no literal")?,
            window,
            uniform: decoder.names.constant(base.trim()).is_some(),
        })
    }

    /// Each lane's generic address. Those of `mask` must be multiples of `size`, a power of two.
    #[inline(always)]
    pub fn resolve(self, registers: &Registers, mask: Mask, size: usize) -> Result<[u64; LANES]> {
        let bases = registers.read::<u64>(self.base);
        // Addresses within the small state spaces have 32 bits, and wrap around there.
        let kept_bits = if self.window == 0 {
            u64::MAX
        } else {
            u32::MAX.into()
        };
        let addresses =
            per_lane(|lane| (bases[lane].wrapping_add(self.offset) & kept_bits) + self.window);
        let misaligned = lanes_where(|lane| addresses[lane] as u32 & (size as u32 - 1) != 0);
        if misaligned & mask != 0 {
            let lane = (misaligned & mask).trailing_zeros();
            let offset = split_address(addresses[lane as usize]).1;
            bail!("misaligned access: lane {lane} accesses {size} bytes at offset {offset}");
        }
        Ok(addresses)
    }
}

/// Reads `N` bytes for one lane, from the memory space that `address` lies in.
#[inline(always)]
fn load<const N: usize>(
    warp: &mut Warp,
    block: &mut Block,
    lane: usize,
    address: u64,
) -> Result<[u8; N]> {
    let bytes = match split_address(address) {
        (SHARED_WINDOW, offset) => return block.shared.read(lane, offset),
        (LOCAL_WINDOW, offset) => within(&mut warp.local[lane], offset, N, "local memory")?,
        (PARAM_WINDOW, offset) => within(block.params, offset, N, "the parameters")?,
        _ => {
            block.work.bytes += N as u64;
            block.global.bytes(address, N)?
        }
    };
    Ok(bytes.try_into()?)
}

/// Writes `N` bytes for one lane, to the memory space that `address` lies in.
#[inline(always)]
fn store<const N: usize>(
    warp: &mut Warp,
    block: &mut Block,
    lane: usize,
    address: u64,
    value: [u8; N],
) -> Result<()> {
    let bytes = match split_address(address) {
        (SHARED_WINDOW, offset) => return block.shared.write(lane, offset, value),
        (LOCAL_WINDOW, offset) => within(&mut warp.local[lane], offset, N, "local memory")?,
        _ => {
            block.work.bytes += N as u64;
            block.global.bytes(address, N)?
        }
    };
    bytes.copy_from_slice(&value);
    Ok(())
}

/// Element `index` of each lane's bytes, extended as `T` is.
#[inline(always)]
fn extract<T: Scalar, const N: usize>(bytes: &[[u8; N]; LANES], index: usize) -> [T; LANES] {
    let size = size_of::<T>().min(N);
    per_lane(|lane| {
        let mut word = [0; 8];
        word[..size].copy_from_slice(&bytes[lane][index * size..][..size]);
        T::from_register(u64::from_le_bytes(word))
    })
}

/// Sets element `index` of each lane's bytes.
#[inline(always)]
fn insert<T: Scalar, const N: usize>(
    bytes: &mut [[u8; N]; LANES],
    index: usize,
    values: [T; LANES],
) {
    let size = size_of::<T>().min(N);
    for (bytes, value) in bytes.iter_mut().zip(values) {
        bytes[index * size..][..size].copy_from_slice(&value.to_register().to_le_bytes()[..size]);
    }
}

struct Access {
    window: u64,
    element: Type,
}

impl Access {
    /// `ld` or `st` of `N` bytes for each lane.
    fn transfer<const N: usize>(&self, decoder: &mut Decoder) -> Result<Operation> {
        match self.element {
            Type::Signed(8) => self.transfer_elements::<i8, N>(decoder),
            Type::Signed(16) => self.transfer_elements::<i16, N>(decoder),
            Type::Signed(32) => self.transfer_elements::<i32, N>(decoder),
            other => match other.bits() {
                8 => self.transfer_elements::<u8, N>(decoder),
                16 => self.transfer_elements::<u16, N>(decoder),
                32 => self.transfer_elements::<u32, N>(decoder),
                _ => self.transfer_elements::<u64, N>(decoder),
            },
        }
    }

    /// Decodes an `ld` or `st` of `N` bytes, as elements of type `T` with a register each.
    fn transfer_elements<T: Scalar, const N: usize>(
        &self,
        decoder: &mut Decoder,
    ) -> Result<Operation> {
        let is_load = decoder.opcode == "ld";
        let address = Address::decode(decoder, usize::from(is_load), self.window)?;
        let elements = decoder.vector(usize::from(!is_load))?;
        ensure!(
            elements.len() * size_of::<T>() == N,
            "the registers do not fit the vector"
        );
        if !is_load {
            return Ok(Box::new(move |warp, block, mask| {
                let addresses = address.resolve(&warp.registers, mask, N)?;
                let mut bytes = [[0; N]; LANES];
                for (index, &element) in elements.iter().enumerate() {
                    insert(&mut bytes, index, warp.registers.read::<T>(element));
                }
                for lane in lanes(mask) {
                    store(warp, block, lane, addresses[lane], bytes[lane])?;
                }
                Ok(())
            }));
        }
        let broadcast = address.uniform && address.window == PARAM_WINDOW;
        Ok(Box::new(move |warp, block, mask| {
            let addresses = address.resolve(&warp.registers, mask, N)?;
            let mut bytes = [[0; N]; LANES];
            if broadcast {
                bytes.fill(load(warp, block, 0, addresses[0])?);
            } else {
                for lane in lanes(mask) {
                    bytes[lane] = load(warp, block, lane, addresses[lane])?;
                }
            }
            for (index, &element) in elements.iter().enumerate() {
                warp.registers
                    .write(element, extract::<T, N>(&bytes, index), mask);
            }
            Ok(())
        }))
    }

    /// `atom.add` and `red.add` in global memory, in the order of the lanes.
    fn atomic_add(&self, decoder: &mut Decoder) -> Result<Operation> {
        decoder.require(&["add"])?;
        ensure!(self.window == 0, "only implemented in global memory");
        if decoder.opcode == "red" {
            decoder.operands.insert(0, "_");
        }
        let result = decoder.register(0)?;
        let address = Address::decode(decoder, 1, self.window)?;
        let addend = decoder.register(2)?;
        let add: fn(u32, u32) -> u32 = match self.element {
            Type::F32 => |a, b| (f32::from_bits(a) + f32::from_bits(b)).to_bits(),
            _ => u32::wrapping_add,
        };
        Ok(Box::new(move |warp, block, mask| {
            let addresses = address.resolve(&warp.registers, mask, 4)?;
            let addends = warp.registers.read::<u32>(addend);
            let mut old = [0; LANES];
            for lane in lanes(mask) {
                old[lane] = u32::from_le_bytes(load(warp, block, lane, addresses[lane])?);
                let sum = add(old[lane], addends[lane]).to_le_bytes();
                store(warp, block, lane, addresses[lane], sum)?;
            }
            warp.registers.write(result, old, mask);
            Ok(())
        }))
    }
}

/// A warp's `cp.async` copies that no wait has completed yet.
#[derive(Default)]
pub struct AsyncCopies(Vec<AsyncCopy>);

struct AsyncCopy {
    lane: usize,
    shared_offset: usize,
    bytes: [u8; 16],
}

/// `cp.async` of 16 bytes and `cp.async.wait_all`. The bytes arrive only at the wait.
fn async_copy(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["async"])?;
    if decoder.take("wait_all") {
        return Ok(Box::new(|warp, block, mask| {
            for copy in warp
                .copies
                .0
                .extract_if(.., |copy| mask >> copy.lane & 1 == 1)
            {
                block
                    .shared
                    .write(copy.lane, copy.shared_offset, copy.bytes)?;
            }
            Ok(())
        }));
    }
    ensure!(
        take_window(decoder) == SHARED_WINDOW,
        "the destination must be shared memory"
    );
    decoder.require(&["global"])?;
    ensure!(
        matches!(decoder.operands[..], [_, _, "16"] | [_, _, "16", "16"]),
        "only whole copies of 16 bytes are implemented"
    );
    let destination = Address::decode(decoder, 0, SHARED_WINDOW)?;
    let source = Address::decode(decoder, 1, 0)?;
    Ok(Box::new(move |warp, block, mask| {
        let destinations = destination.resolve(&warp.registers, mask, 16)?;
        let sources = source.resolve(&warp.registers, mask, 16)?;
        for lane in lanes(mask) {
            let shared_offset = split_address(destinations[lane]).1;
            block.shared.start_write::<16>(lane, shared_offset)?;
            let bytes = load(warp, block, lane, sources[lane])?;
            warp.copies.0.push(AsyncCopy {
                lane,
                shared_offset,
                bytes,
            });
        }
        Ok(())
    }))
}
