//! Instructions in which the lanes of a warp work together: shuffles, votes and tensor cores.
//!
//! Of an 8×8 matrix of 16-bit elements, lane l holds row l / 4, columns 2·(l mod 4) and the next.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use super::load_store::{Address, take_window};
use super::registers::{Register, per_lane};
use super::scalar::unpack_bf16x2;
use super::{LANES, Mask, Operation};
use crate::memory::{SHARED_WINDOW, split_address};
use crate::shared_memory::SEVERAL_LANES;

/// Decodes `activemask`, `shfl`, `vote`, `ldmatrix`, `movmatrix`, `mma` or `bar.warp`.
pub fn decode(decoder: &mut Decoder) -> Result<Operation> {
    if decoder.opcode == "activemask" {
        decoder.require(&["b32"])?;
        let [d] = decoder.registers()?;
        return Ok(Box::new(move |warp, _, mask| {
            warp.registers.write(d, [mask; LANES], mask);
            Ok(())
        }));
    }
    decoder.require(&["sync"])?;
    if decoder.take("aligned") {
        decoder.await_whole_warp();
    } else {
        let member_mask = decoder.operands.pop().context("no member mask")?;
        decoder.member_mask = Some(decoder.names.register(member_mask)?);
    }
    match decoder.opcode {
        "shfl" => shuffle(decoder),
        "vote" => vote(decoder),
        "ldmatrix" => load_matrices(decoder),
        "movmatrix" => move_matrix(decoder),
        "mma" => mma(decoder),
        _ => {
            decoder.require(&["warp"])?;
            Ok(Box::new(|warp, block, mask| {
                ensure!(
                    warp.is_whole_warp(mask),
                    "a barrier for part of a warp is not implemented"
                );
                block.shared.sync_warp();
                Ok(())
            }))
        }
    }
}

/// Decodes `shfl`, in which each lane reads another lane's value.
fn shuffle(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["b32"])?;
    // Given a lane, the instruction's operand and the bits that select the lane's segment.
    let mode = decoder
        .take_any(&["up", "down", "bfly", "idx"])
        .context("no mode")?;
    let source_lane: fn(i32, i32, i32) -> i32 = match mode {
        "up" => |lane, delta, _| lane - delta,
        "down" => |lane, delta, _| lane + delta,
        "bfly" => |lane, bits, _| lane ^ bits,
        _ => |lane, index, segment| lane & segment | index & !segment,
    };
    let is_up = mode == "up";
    let results = decoder.operand(0)?;
    let (value, in_range) = results.split_once('|').unwrap_or((results, "_"));
    decoder.operands.splice(..1, [value, in_range]);
    let [d, p, a, b, c] = decoder.registers()?;
    Ok(Box::new(move |warp, _, mask| {
        let [a, b, c] = [a, b, c].map(|register| warp.registers.read::<i32>(register));
        let mut values = a;
        let mut in_range = [false; LANES];
        for lane in 0..LANES {
            let segment = c[lane] >> 8 & 31;
            let limit = lane as i32 & segment | c[lane] & 31 & !segment;
            let source = source_lane(lane as i32, b[lane] & 31, segment);
            in_range[lane] = if is_up {
                source >= limit
            } else {
                source <= limit
            };
            if in_range[lane] {
                // The value of a lane that does not take part is undefined, so it is a NaN here.
                let takes_part = mask >> source & 1 == 1;
                values[lane] = if takes_part { a[source as usize] } else { -1 };
            }
        }
        warp.registers.write(d, values, mask);
        warp.registers.write(p, in_range, mask);
        Ok(())
    }))
}

/// Decodes `vote`, which combines a predicate over the member lanes.
fn vote(decoder: &mut Decoder) -> Result<Operation> {
    decoder.take_type()?;
    let result: fn(Mask, Mask) -> u32 = match decoder.take_any(&["all", "any", "ballot"]) {
        Some("all") => |votes, voters| (votes == voters).into(),
        Some("any") => |votes, _| (votes != 0).into(),
        Some(_) => |votes, _| votes,
        None => bail!("the mode is not implemented"),
    };
    let d = decoder.register(0)?;
    let predicate = decoder.predicate(1)?;
    let member_mask = decoder.member_mask.context("no member mask")?;
    Ok(Box::new(move |warp, _, mask| {
        let votes = warp.registers.predicate(predicate) & mask;
        let members = warp.registers.read::<u32>(member_mask);
        let values = per_lane(|lane| result(votes & members[lane], mask & members[lane]));
        warp.registers.write(d, values, mask);
        Ok(())
    }))
}

fn require_all_lanes(mask: Mask) -> Result<()> {
    ensure!(
        mask == Mask::MAX,
        "only lanes {mask:#010x} execute an instruction that needs all 32"
    );
    Ok(())
}

/// The transpose of an 8×8 matrix of 16-bit elements.
#[inline(always)]
fn transpose(matrix: [u32; LANES]) -> [u32; LANES] {
    let element =
        |row: usize, column: usize| matrix[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
    per_lane(|lane| {
        let (row, column) = (lane / 4, lane % 4 * 2);
        element(column, row) | element(column + 1, row) << 16
    })
}

/// Decodes `movmatrix`, which transposes an 8 × 8 matrix that is spread over the warp.
fn move_matrix(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["m8n8", "trans", "b16"])?;
    let [d, a] = decoder.registers()?;
    Ok(Box::new(move |warp, _, mask| {
        require_all_lanes(mask)?;
        let matrix = warp.registers.read(a);
        warp.registers.write(d, transpose(matrix), mask);
        Ok(())
    }))
}

/// `ldmatrix`: lane l gives the address of row l mod 8 of matrix l / 8.
fn load_matrices(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["m8n8", "b16"])?;
    let transposed = decoder.take("trans");
    let window = take_window(decoder);
    let matrices = decoder.vector(0)?;
    decoder.require(&[&format!("x{}", matrices.len())])?;
    let address = Address::decode(decoder, 1, window)?;
    let address_lanes = Mask::MAX >> (LANES - 8 * matrices.len());
    Ok(Box::new(move |warp, block, mask| {
        require_all_lanes(mask)?;
        let addresses = address.resolve(&warp.registers, address_lanes, 16)?;
        for (&register, rows) in matrices.iter().zip(addresses.chunks(8)) {
            let mut bytes = [[0; 16]; 8];
            for (row, &address) in bytes.iter_mut().zip(rows) {
                let (window, offset) = split_address(address);
                ensure!(
                    window == SHARED_WINDOW,
                    "access out of bounds: not in shared memory"
                );
                *row = block.shared.read(SEVERAL_LANES, offset)?;
            }
            let (words, _) = bytes.as_flattened().as_chunks();
            let mut matrix = per_lane(|lane| u32::from_le_bytes(words[lane]));
            if transposed {
                matrix = transpose(matrix);
            }
            warp.registers.write(register, matrix, mask);
        }
        Ok(())
    }))
}

/// `d = a · b + c`, with a 16×16 `a` and a 16×8 `b` in bf16. Products are exact and are added in
/// f32, in the order of k. A GPU adds them in an order of its own.
fn mma(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"])?;
    let d: [Register; 4] = decoder.vector(0)?[..].try_into()?;
    let a: [Register; 4] = decoder.vector(1)?[..].try_into()?;
    let b: [Register; 2] = decoder.vector(2)?[..].try_into()?;
    let c: [Register; 4] = decoder.vector(3)?[..].try_into()?;
    Ok(Box::new(move |warp, block, mask| {
        require_all_lanes(mask)?;
        block.work.mma += 1;
        // Register i of `a` has the upper or lower 8 rows by i mod 2, and the first or second 8 of k
        // by i / 2. Register i of `b` has those 8 of k, as a transposed matrix.
        let a = a.map(|register| warp.registers.read::<u32>(register));
        let b = b.map(|register| warp.registers.read::<u32>(register));
        // Register i of `c` and `d` has the upper or lower rows by i / 2, and a lane's first or
        // second column by i mod 2.
        let mut sums = c.map(|register| warp.registers.read::<f32>(register));
        for k_pair in 0..8 {
            let (k_half, k_lane) = (k_pair / 4, k_pair % 4);
            for (index, sum) in sums.iter_mut().enumerate() {
                let left = &a[2 * k_half + index / 2];
                let right = &b[k_half];
                *sum = per_lane(|lane| {
                    let (row, column) = (lane / 4, lane % 4 * 2 + index % 2);
                    let left = unpack_bf16x2(left[4 * row + k_lane]);
                    let right = unpack_bf16x2(right[4 * column + k_lane]);
                    sum[lane] + left[0] * right[0] + left[1] * right[1]
                });
            }
        }
        for (register, sum) in d.into_iter().zip(sums) {
            warp.registers.write(register, sum, mask);
        }
        Ok(())
    }))
}
