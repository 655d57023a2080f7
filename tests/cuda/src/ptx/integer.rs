//! Arithmetic and logic on integers and predicates.

use anyhow::{Result, bail, ensure};

use super::Operation;
use super::decoder::Decoder;
use super::registers::per_lane;
use super::scalar::{Type, with_integer_type};

/// Decodes an instruction on an integer type or on predicates.
pub fn decode(decoder: &mut Decoder, operand_type: Type) -> Result<Operation> {
    if operand_type == Type::Predicate {
        return predicate_logic(decoder);
    }
    match decoder.opcode {
        "mul" | "mad" => multiply(decoder, operand_type),
        "prmt" => decoder.ternary(permute_bytes),
        "shf" => funnel_shift(decoder),
        "bfi" => insert_bits(decoder, operand_type),
        _ => with_integer_type!(operand_type, T => match decoder.opcode {
            "add" => decoder.binary(T::wrapping_add),
            "sub" => decoder.binary(T::wrapping_sub),
            // The result of a division by zero is unspecified.
            "div" => decoder.binary(|a: T, b: T| a.checked_div(b).unwrap_or(!0)),
            "rem" => decoder.binary(|a: T, b: T| a.checked_rem(b).unwrap_or(!0)),
            "neg" => decoder.unary(T::wrapping_neg),
            "abs" => decoder.unary(|a: T| a.max(a.wrapping_neg())),
            "min" => decoder.binary(T::min),
            "max" => decoder.binary(T::max),
            "and" => decoder.binary(|a: T, b: T| a & b),
            "or" => decoder.binary(|a: T, b: T| a | b),
            "xor" => decoder.binary(|a: T, b: T| a ^ b),
            "not" => decoder.unary(|a: T| !a),
            "shl" => decoder.binary(T::unbounded_shl),
            "shr" => decoder.binary(T::unbounded_shr),
            "popc" => decoder.unary(T::count_ones),
            "clz" => decoder.unary(T::leading_zeros),
            "brev" => decoder.unary(T::reverse_bits),
            "bfe" => decoder.ternary(|a: T, start: u8, length: u8| {
                // Shifting the field to the top and back extends it by its sign, if `T` has one.
                let unused = T::BITS.saturating_sub(length.into());
                if length == 0 {
                    0
                } else {
                    a.unbounded_shr(start.into()) << unused >> unused
                }
            }),
            "setp" => decoder.compare::<T>(),
            _ => bail!("the opcode is not implemented"),
        }),
    }
}

/// Decodes `and`, `or`, `xor` or `not` on predicates.
fn predicate_logic(decoder: &mut Decoder) -> Result<Operation> {
    match decoder.opcode {
        "and" => decoder.binary(|a: bool, b: bool| a & b),
        "or" => decoder.binary(|a: bool, b: bool| a | b),
        "xor" => decoder.binary(|a: bool, b: bool| a ^ b),
        "not" => decoder.unary(|a: bool| !a),
        _ => bail!("the opcode is not implemented for predicates"),
    }
}

/// Decodes `mul` or `mad`, which keeps the product's low half, its high half or all of it.
#[expect(clippy::unnecessary_cast, reason = "`T` is each integer type in turn")]
fn multiply(decoder: &mut Decoder, operand_type: Type) -> Result<Operation> {
    let part = decoder.take_any(&["lo", "hi", "wide"]);
    with_integer_type!(operand_type, T => {
        let wide = |a: T, b: T| (a as i64).wrapping_mul(b as i64);
        let high = |a: T, b: T| ((a as i128).wrapping_mul(b as i128) >> T::BITS) as T;
        match (decoder.opcode, part) {
            ("mul", Some("lo")) => decoder.binary(T::wrapping_mul),
            ("mul", Some("hi")) => decoder.binary(high),
            ("mul", Some("wide")) => decoder.binary(wide),
            ("mad", Some("lo")) => decoder.ternary(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
            ("mad", Some("hi")) => decoder.ternary(move |a, b, c: T| high(a, b).wrapping_add(c)),
            ("mad", Some("wide")) => decoder.ternary(move |a, b, c: i64| wide(a, b).wrapping_add(c)),
            _ => bail!("`.lo`, `.hi` or `.wide` is missing"),
        }
    })
}

/// `prmt`: each nibble of `selectors` picks one of the eight bytes of `a` and `b`, or its sign.
fn permute_bytes(a: u32, b: u32, selectors: u32) -> u32 {
    let bytes = u64::from(a) | u64::from(b) << 32;
    let mut result = 0;
    for index in 0..4 {
        let selector = selectors >> (4 * index);
        let mut byte = (bytes >> (8 * (selector & 7))) as u8;
        if selector & 8 != 0 {
            byte = (byte.cast_signed() >> 7).cast_unsigned();
        }
        result |= u32::from(byte) << (8 * index);
    }
    result
}

/// `shf`: shifts the 64 bits of two registers, and keeps the half that was shifted towards.
fn funnel_shift(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["wrap"])?;
    let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    match decoder.take_any(&["l", "r"]) {
        Some("l") => decoder.ternary(move |a, b, n: u32| (join(a, b) << (n % 32) >> 32) as u32),
        Some(_) => decoder.ternary(move |a, b, n: u32| (join(a, b) >> (n % 32)) as u32),
        None => bail!("`.l` or `.r` is missing"),
    }
}

/// `bfi`: `base` with a field replaced by the low bits of `field`.
fn insert_bits(decoder: &mut Decoder, operand_type: Type) -> Result<Operation> {
    ensure!(operand_type.bits() >= 32, "only 32 and 64 bits are defined");
    let [d, field, base, start, length] = decoder.registers()?;
    Ok(Box::new(move |warp, _, mask| {
        let [field, base] = [field, base].map(|register| warp.registers.read::<u64>(register));
        let [start, length] = [start, length].map(|register| warp.registers.read::<u8>(register));
        let values = per_lane(|lane| {
            let shift = |bits: u64| bits.unbounded_shl(start[lane].into());
            let replaced = shift(!u64::MAX.unbounded_shl(length[lane].into()));
            base[lane] & !replaced | shift(field[lane]) & replaced
        });
        warp.registers.write(d, values, mask);
        Ok(())
    }))
}
