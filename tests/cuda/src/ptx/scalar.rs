//! PTX's scalar types, and the Rust types that stand for them.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// A `.u` or `.b` type of this many bits.
    Unsigned(usize),
    Signed(usize),
    Bf16,
    /// Two bf16 in 32 bits.
    Bf16x2,
    F16,
    F32,
    F64,
}

impl Type {
    /// The type that a modifier names, given without its dot.
    pub fn parse(name: &str) -> Option<Self> {
        let bits = || {
            name[1..]
                .parse()
                .ok()
                .filter(|bits| [8, 16, 32, 64].contains(bits))
        };
        match name {
            "pred" => Some(Self::Predicate),
            "bf16" => Some(Self::Bf16),
            "bf16x2" => Some(Self::Bf16x2),
            "f16" => Some(Self::F16),
            "f32" => Some(Self::F32),
            "f64" => Some(Self::F64),
            _ if name.starts_with(['b', 'u']) => bits().map(Self::Unsigned),
            _ if name.starts_with('s') => bits().map(Self::Signed),
            _ => None,
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Bf16 | Self::F16 => 16,
            Self::Bf16x2 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::Predicate | Self::Unsigned(_) | Self::Signed(_))
    }
}

/// A value that a register can hold.
pub trait Scalar: Copy + Send + Sync + 'static {
    /// Whether it has more than 32 bits.
    const WIDE: bool = size_of::<Self>() > 4;

    /// The value in the low bits. Higher bits are ignored.
    fn from_register(bits: u64) -> Self;

    /// The value's bits, extended by its sign if it is a signed integer.
    fn to_register(self) -> u64;
}

macro_rules! impl_scalar {
    ($($type:ty: $bits:ident => $from:expr, $value:ident => $to:expr;)*) => {$(
        impl Scalar for $type {
            #[inline(always)]
            fn from_register($bits: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn to_register(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
    ($($integer:ty),*) => {
        impl_scalar! { $($integer: bits => bits as $integer, value => value as u64;)* }
    };
}

impl_scalar!(u8, u16, u32, u64, i8, i16, i32, i64);
impl_scalar! {
    bool: bits => bits & 1 == 1, value => value.into();
    bf16: bits => bf16::from_bits(bits as u16), value => value.to_bits().into();
    f16: bits => f16::from_bits(bits as u16), value => value.to_bits().into();
    f32: bits => f32::from_bits(bits as u32), value => value.to_bits().into();
    f64: bits => f64::from_bits(bits), value => value.to_bits();
}

/// The two halves of a `bf16x2`, the low one first.
#[inline(always)]
pub fn unpack_bf16x2(bits: u32) -> [f32; 2] {
    [bits << 16, bits & 0xffff_0000].map(f32::from_bits)
}

/// Rounds two values to a `bf16x2`.
#[inline(always)]
pub fn pack_bf16x2(low: f32, high: f32) -> u32 {
    let round = |value| u32::from(bf16::from_f32(value).to_bits());
    round(low) | round(high) << 16
}

/// Evaluates `$body` with `$T` as the Rust type of an integer [`Type`], and fails for any other.
macro_rules! with_integer_type {
    ($type:expr, $T:ident => $body:expr) => {
        with_integer_type!(@match $type, $T, $body,
            Unsigned 8 u8, Unsigned 16 u16, Unsigned 32 u32, Unsigned 64 u64,
            Signed 8 i8, Signed 16 i16, Signed 32 i32, Signed 64 i64)
    };
    (@match $type:expr, $T:ident, $body:expr, $($kind:ident $bits:literal $rust:ty),*) => {
        match $type {
            $(Type::$kind($bits) => {
                type $T = $rust;
                $body
            })*
            other => anyhow::bail!("not implemented for {other:?}"),
        }
    };
}
pub(super) use with_integer_type;
