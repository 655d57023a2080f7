//! Moves, selections and conversions between types.

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};

use super::decoder::Decoder;
use super::float::{Direction, flush_to_zero};
use super::registers::per_lane;
use super::scalar::{Scalar, Type, pack_bf16x2, with_integer_type};
use super::{LANES, Operation};

/// Decodes `mov`, `selp` or `cvt`.
pub fn decode(decoder: &mut Decoder) -> Result<Operation> {
    let result_type = decoder.take_type()?;
    let wide = result_type.bits() == 64;
    match decoder.opcode {
        "cvt" => {
            let source_type = decoder.take_type()?;
            convert(decoder, result_type, source_type)
        }
        "selp" if wide => decoder.ternary(select::<u64>),
        "selp" => decoder.ternary(select::<u32>),
        _ if decoder.operand(0)?.starts_with('{') => unpack(decoder, result_type),
        _ if decoder.operand(1)?.starts_with('{') => pack(decoder, result_type),
        _ if wide => decoder.unary(|a: u64| a),
        _ => decoder.unary(|a: u32| a),
    }
}

#[inline(always)]
fn select<T>(a: T, b: T, condition: bool) -> T {
    if condition { a } else { b }
}

/// `mov.b32 d, {low, high}`
fn pack(decoder: &mut Decoder, whole_type: Type) -> Result<Operation> {
    let whole = decoder.register(0)?;
    let parts = decoder.vector(1)?;
    let part_bits = whole_type.bits() / parts.len();
    Ok(Box::new(move |warp, _, mask| {
        let mut packed = [0u64; LANES];
        for (index, &part) in parts.iter().enumerate() {
            let part = warp.registers.read::<u32>(part);
            packed = per_lane(|lane| {
                let bits = u64::from(part[lane]) & ((1 << part_bits) - 1);
                packed[lane] | bits << (index * part_bits)
            });
        }
        warp.registers.write(whole, packed, mask);
        Ok(())
    }))
}

/// `mov.b32 {low, high}, a`
fn unpack(decoder: &mut Decoder, whole_type: Type) -> Result<Operation> {
    let parts = decoder.vector(0)?;
    let whole = decoder.register(1)?;
    let part_bits = whole_type.bits() / parts.len();
    Ok(Box::new(move |warp, _, mask| {
        let packed = warp.registers.read::<u64>(whole);
        for (index, &part) in parts.iter().enumerate() {
            let values = per_lane(|lane| (packed[lane] >> (index * part_bits)) as u32);
            warp.registers.write(part, values, mask);
        }
        Ok(())
    }))
}

/// Decodes a `cvt` between any two types.
fn convert(decoder: &mut Decoder, result_type: Type, source_type: Type) -> Result<Operation> {
    match (result_type.is_float(), source_type.is_float()) {
        (false, false) => {
            with_integer_type!(source_type, S => with_integer_type!(result_type, D => {
                decoder.unary(|a: S| D::from_register(a.to_register()))
            }))
        }
        (true, false) => {
            let direction = Direction::take(decoder);
            ensure!(direction.is_some() || decoder.take("rn"), "no rounding");
            with_integer_type!(source_type, S => match (result_type, direction) {
                (Type::F32, None) => decoder.unary(|a: S| a as f32),
                (Type::F32, Some(direction)) => decoder.unary(move |a: S| {
                    let lost = i128::from(a) - a as f64 as i128;
                    direction.round(a as f64, lost as f64)
                }),
                (Type::F64, None) => decoder.unary(|a: S| a as f64),
                _ => bail!("not implemented for {result_type:?}"),
            })
        }
        (false, true) => {
            let Some(round) = integer_rounding(decoder) else {
                bail!("no rounding to an integer");
            };
            // Like PTX, `as` saturates, and gives 0 for a NaN.
            with_integer_type!(result_type, D => match source_type {
                Type::F32 => decoder.unary(move |a: f32| round(a.into()) as D),
                Type::F64 => decoder.unary(move |a: f64| round(a) as D),
                _ => bail!("not implemented for {source_type:?}"),
            })
        }
        (true, true) => convert_between_floats(decoder, result_type, source_type),
    }
}

/// Takes the modifier that rounds to an integer, if there is one, and returns its function.
fn integer_rounding(decoder: &mut Decoder) -> Option<fn(f64) -> f64> {
    Some(match decoder.take_any(&["rni", "rzi", "rmi", "rpi"])? {
        "rni" => f64::round_ties_even,
        "rzi" => f64::trunc,
        "rmi" => f64::floor,
        _ => f64::ceil,
    })
}

/// Decodes a `cvt` from one floating-point type to another.
fn convert_between_floats(
    decoder: &mut Decoder,
    result_type: Type,
    source_type: Type,
) -> Result<Operation> {
    if result_type.bits() < source_type.bits() || result_type == Type::Bf16x2 {
        ensure!(
            decoder.take("rn"),
            "only rounding to nearest is implemented"
        );
    }
    match (result_type, source_type) {
        (Type::Bf16, Type::F32) => decoder.unary(bf16::from_f32),
        (Type::Bf16x2, Type::F32) => decoder.binary(|high, low| pack_bf16x2(low, high)),
        (Type::F16, Type::F32) => decoder.unary(f16::from_f32),
        (Type::F32, Type::F16) => decoder.unary(f16::to_f32),
        (Type::F32, Type::F64) => decoder.unary(|a: f64| a as f32),
        (Type::F64, Type::F32) => decoder.unary(|a: f32| f64::from(a)),
        (Type::F32, Type::F32) => {
            if let Some(round) = integer_rounding(decoder) {
                decoder.unary(move |a: f32| round(a.into()) as f32)
            } else if decoder.take("sat") {
                decoder.unary(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 })
            } else {
                decoder.require(&["ftz"])?;
                decoder.unary(flush_to_zero)
            }
        }
        _ => bail!("not implemented from {source_type:?} to {result_type:?}"),
    }
}
