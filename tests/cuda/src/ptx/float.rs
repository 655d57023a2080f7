//! Floating-point arithmetic. `.approx` and `.full` instructions give the host's result, which is
//! within the error that PTX allows them.

use anyhow::{Result, bail};
use half::bf16;

use super::Operation;
use super::decoder::Decoder;
use super::scalar::{Type, unpack_bf16x2};

/// Decodes an arithmetic instruction on a floating-point type.
pub fn decode(decoder: &mut Decoder, operand_type: Type) -> Result<Operation> {
    match operand_type {
        Type::F32 => decode_f32(decoder),
        Type::F64 => decode_f64(decoder),
        _ => decode_bf16(decoder, operand_type),
    }
}

/// The instructions that round to nearest, or not at all, and exist for both f32 and f64.
macro_rules! basic_arithmetic {
    ($decoder:ident, $T:ty) => {
        match $decoder.opcode {
            "add" => $decoder.binary(|a: $T, b: $T| a + b),
            "sub" => $decoder.binary(|a: $T, b: $T| a - b),
            "mul" => $decoder.binary(|a: $T, b: $T| a * b),
            "div" => $decoder.binary(|a: $T, b: $T| a / b),
            "fma" => $decoder.ternary(<$T>::mul_add),
            "neg" => $decoder.unary(|a: $T| -a),
            "abs" => $decoder.unary(<$T>::abs),
            "min" => $decoder.binary(<$T>::min),
            "max" => $decoder.binary(<$T>::max),
            "rcp" => $decoder.unary(<$T>::recip),
            "sqrt" => $decoder.unary(<$T>::sqrt),
            // The sign comes from the first operand.
            "copysign" => $decoder.binary(|a: $T, b: $T| b.copysign(a)),
            "setp" => $decoder.compare::<$T>(),
            _ => bail!("the opcode is not implemented"),
        }
    };
}

fn decode_f64(decoder: &mut Decoder) -> Result<Operation> {
    decoder.take("rn");
    basic_arithmetic!(decoder, f64)
}

/// Decodes an instruction on `f32`.
fn decode_f32(decoder: &mut Decoder) -> Result<Operation> {
    if let Some(direction) = Direction::take(decoder) {
        return decode_directed(decoder, direction);
    }
    if decoder.take_any(&["rn", "approx", "full"]) == Some("approx") {
        return decode_approximate(decoder);
    }
    if decoder.take("NaN") {
        let keep_nan = |a: f32, b: f32, result| {
            if a.is_nan() || b.is_nan() {
                f32::NAN
            } else {
                result
            }
        };
        return match decoder.opcode {
            "min" => decoder.binary(move |a, b| keep_nan(a, b, a.min(b))),
            "max" => decoder.binary(move |a, b| keep_nan(a, b, a.max(b))),
            _ => bail!("the opcode is not implemented with `.NaN`"),
        };
    }
    basic_arithmetic!(decoder, f32)
}

/// `.ftz`: a subnormal number becomes a zero of its sign.
#[inline(always)]
pub fn flush_to_zero(x: f32) -> f32 {
    if x.is_subnormal() {
        0f32.copysign(x)
    } else {
        x
    }
}

/// Decodes an `f32` instruction that has the modifier `.approx`.
fn decode_approximate(decoder: &mut Decoder) -> Result<Operation> {
    let ftz = decoder.take("ftz");
    let flush = move |x| if ftz { flush_to_zero(x) } else { x };
    let function: fn(f32) -> f32 = match decoder.opcode {
        "div" => return decoder.binary(move |a, b| flush(flush(a) / flush(b))),
        "rcp" => f32::recip,
        "sqrt" => f32::sqrt,
        "rsqrt" => |x| x.sqrt().recip(),
        "ex2" => f32::exp2,
        "lg2" => f32::log2,
        // A GPU's `sin`, `cos` and `tanh` are far less exact than the host's, which would hide their error.
        _ => bail!("the opcode is not implemented with `.approx`"),
    };
    decoder.unary(move |x| flush(function(flush(x))))
}

/// A rounding other than to the nearest number.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Zero,
    Down,
    Up,
}

impl Direction {
    /// Takes the instruction's `.rz`, `.rm` or `.rp`.
    pub fn take(decoder: &mut Decoder) -> Option<Self> {
        Some(match decoder.take_any(&["rz", "rm", "rp"])? {
            "rz" => Self::Zero,
            "rm" => Self::Down,
            _ => Self::Up,
        })
    }

    /// Rounds the number `value + lost`, where `lost` is too small for `value` to hold.
    #[inline(always)]
    pub fn round(self, value: f64, lost: f64) -> f32 {
        let nearest = value as f32;
        let exact_minus_nearest = (value - f64::from(nearest)) + lost;
        let down = self == Self::Down || (self == Self::Zero && value > 0.0);
        if down && exact_minus_nearest < 0.0 {
            nearest.next_down()
        } else if !down && exact_minus_nearest > 0.0 {
            nearest.next_up()
        } else {
            nearest
        }
    }
}

/// Decodes an `f32` `add`, `mul` or `fma` that rounds in `direction`.
fn decode_directed(decoder: &mut Decoder, direction: Direction) -> Result<Operation> {
    let fma = move |a, b, c| directed_fma(a, b, c, direction);
    match decoder.opcode {
        "add" => decoder.binary(move |a, b| fma(a, 1.0, b)),
        "mul" => decoder.binary(move |a, b| fma(a, b, -0.0)),
        "fma" => decoder.ternary(fma),
        _ => bail!("the opcode is not implemented with this rounding"),
    }
}

/// `a · b + c`, rounded once in a direction.
#[inline(always)]
fn directed_fma(a: f32, b: f32, c: f32, direction: Direction) -> f32 {
    // The product is exact in f64, and Knuth's two-sum gives what the addition loses.
    let product = f64::from(a) * f64::from(b);
    let addend = f64::from(c);
    let sum = product + addend;
    let addend_part = sum - product;
    let lost = (product - (sum - addend_part)) + (addend - addend_part);
    direction.round(sum, lost)
}

/// `a · b + c`, rounded once to bf16.
#[inline(always)]
fn bf16_fma(a: f32, b: f32, c: f32) -> u32 {
    // Rounding to an odd last bit first makes the second rounding give the right result.
    let down = directed_fma(a, b, c, Direction::Down);
    let up = directed_fma(a, b, c, Direction::Up);
    let odd = if down.to_bits() & 1 == 1 { down } else { up };
    bf16::from_f32(odd).to_bits().into()
}

/// sm_89 has no other bf16 arithmetic than `fma`: the headers add and multiply with it too.
fn decode_bf16(decoder: &mut Decoder, operand_type: Type) -> Result<Operation> {
    decoder.take("rn");
    match (decoder.opcode, operand_type) {
        ("fma", Type::Bf16) => {
            decoder.ternary(|a: bf16, b: bf16, c: bf16| bf16_fma(a.into(), b.into(), c.into()))
        }
        ("fma", Type::Bf16x2) => decoder.ternary(|a: u32, b: u32, c: u32| {
            let [a, b, c] = [unpack_bf16x2(a), unpack_bf16x2(b), unpack_bf16x2(c)];
            bf16_fma(a[0], b[0], c[0]) | bf16_fma(a[1], b[1], c[1]) << 16
        }),
        _ => bail!("the opcode is not implemented for {operand_type:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tiny_addend_decides_a_directed_rounding() {
        for (x, tiny) in [(1.0f32, 1e-30f32), (-1.0, -1e-30)] {
            let towards_zero = x * 1f32.next_down();
            assert_eq!(directed_fma(x, 1.0, -tiny, Direction::Zero), towards_zero);
            assert_eq!(directed_fma(x, 1.0, tiny, Direction::Zero), x);
        }
        assert_eq!(directed_fma(1.0, 1.0, 1e-30, Direction::Up), 1f32.next_up());
        assert_eq!(directed_fma(1.0, 1.0, 1e-30, Direction::Down), 1.0);
        assert_eq!(directed_fma(3.0, 2.0, 1.0, Direction::Up), 7.0);
    }

    #[test]
    fn a_bf16_fma_rounds_only_once() {
        // 1.0625² lies halfway between two bf16 numbers, 0x3f90 and 0x3f91.
        assert_eq!(bf16_fma(1.0625, 1.0625, 0.0), 0x3f90);
        assert_eq!(bf16_fma(1.0625, 1.0625, 1e-30), 0x3f91);
    }
}
