//! NumPy arrays and scalars in a pickle.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};

use super::{Call, Node, Object};
use crate::array::{Array, Dtype, Layout, element_count, row_major_strides};

/// Reads a `bytes` object. Protocol 2 encodes one as Latin-1 text, which must be copied; later
/// protocols' bytes are borrowed.
pub(super) fn bytes(object: Object<'_>) -> Result<Cow<'_, [u8]>> {
    let call = object.call();
    match (
        object.node(),
        call.map(|call| (call.module, call.name, call.arguments)),
    ) {
        (Node::Bytes(bytes), _) => Ok(Cow::Borrowed(bytes)),
        (_, Some(("__builtin__" | "builtins", "bytes", _))) => Ok(Cow::Borrowed(&[])),
        (_, Some(("_codecs", "encode", arguments))) => {
            let [text, encoding] = arguments.unpack()?;
            match (text.node(), encoding.name()?) {
                (Node::Text(utf8), "latin1") => from_latin1(utf8).map(Cow::Owned),
                _ => bail!("bytes are not spelled in Latin-1"),
            }
        }
        _ => Err(object.type_error("bytes")),
    }
}

/// Decodes UTF-8 text of Latin-1 characters into one byte for each character. The loop has no
/// branches: array data is unpredictable, so `chars` would be several times slower.
fn from_latin1(utf8: &[u8]) -> Result<Vec<u8>> {
    let is_lead = |byte: u8| byte & 0xfe == 0xc2;
    let characters = utf8.iter().filter(|&&byte| !is_lead(byte)).count();
    let mut bytes = vec![0; characters + 1];
    let mut filled = 0;
    let mut previous = 0;
    let mut valid = true;
    for &byte in utf8 {
        let continues = byte & 0xc0 == 0x80;
        valid &= (continues == is_lead(previous)) & ((byte < 0xc0) | is_lead(byte));
        bytes[filled] = byte | u8::from(previous == 0xc3) << 6;
        filled += usize::from(!is_lead(byte));
        previous = byte;
    }
    ensure!(
        valid && !is_lead(previous),
        "bytes are not spelled in Latin-1"
    );
    bytes.truncate(characters);
    Ok(bytes)
}

/// The type of an array's items: NumPy's letter for its kind, and its size in bytes.
#[derive(Clone, Copy)]
struct NumpyDtype {
    kind: char,
    size: usize,
    big_endian: bool,
}

impl NumpyDtype {
    /// Reads a pickled `numpy.dtype`.
    fn parse(object: Object) -> Result<Self> {
        let Some(Call {
            module: "numpy",
            name: "dtype",
            arguments,
            state: Some(state),
        }) = object.call()
        else {
            return Err(object.type_error("a plain NumPy dtype"));
        };
        let ([code], [_version, order]) = (arguments.unpack()?, state.unpack()?);
        let mut code = code.name()?.chars();
        let (Some(kind), Ok(count)) = (code.next(), code.as_str().parse::<u32>()) else {
            bail!("a dtype is damaged");
        };
        let size = count as usize * if kind == 'U' { size_of::<char>() } else { 1 };
        Ok(Self {
            kind,
            size,
            big_endian: order.name()? == ">",
        })
    }

    /// The corresponding numeric type. Booleans are read as bytes.
    fn to_dtype(self) -> Result<Dtype> {
        Ok(match (self.kind, self.size) {
            ('f', 2) => Dtype::F16,
            ('f', 4) => Dtype::F32,
            ('f', 8) => Dtype::F64,
            ('i', 1) => Dtype::I8,
            ('i', 2) => Dtype::I16,
            ('i', 4) => Dtype::I32,
            ('i', 8) => Dtype::I64,
            ('u' | 'b', 1) => Dtype::U8,
            ('u', 2) => Dtype::U16,
            ('u', 4) => Dtype::U32,
            ('u', 8) => Dtype::U64,
            ('U' | 'S', _) => bail!("expected numbers, found strings"),
            (kind, size) => bail!(
                "expected real numbers, found the dtype {:?}",
                format!("{kind}{size}")
            ),
        })
    }

    /// Reads up to eight bytes as an unsigned integer.
    fn to_u64(self, raw: &[u8]) -> u64 {
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        if self.big_endian {
            raw.iter().fold(0, append)
        } else {
            raw.iter().rfold(0, append)
        }
    }

    /// One item as text.
    fn to_text(self, raw: &[u8]) -> Result<String> {
        let padded: String = match (self.kind, self.size) {
            ('U', _) => raw
                .chunks(size_of::<char>())
                .map(|unit| char::try_from(self.to_u64(unit) as u32))
                .collect::<Result<_, _>>()?,
            ('S', _) => String::from_utf8(raw.to_vec())?,
            ('u', 1..=8) => self.to_u64(raw).to_string(),
            ('i', size @ 1..=8) => {
                let unused_bits = 64 - 8 * size;
                ((self.to_u64(raw) << unused_bits).cast_signed() >> unused_bits).to_string()
            }
            _ => bail!("expected strings or whole numbers"),
        };
        Ok(padded.trim_end_matches('\0').to_owned())
    }
}

/// An array, or a scalar as an array without axes.
pub(super) enum Ndarray<'a> {
    Packed(PackedArray<'a>),
    /// An array of Python objects, which `items` lists in C order. The length of `items` is not
    /// checked against `shape`.
    Objects {
        shape: Vec<usize>,
        items: Object<'a>,
    },
}

impl<'a> Ndarray<'a> {
    /// Recognises the three calls with which NumPy pickles arrays and scalars. `None` for any other
    /// object.
    pub fn recognise(object: Object<'a>) -> Result<Option<Self>> {
        let Some(call) = object.call() else {
            return Ok(None);
        };
        let module = ["numpy.core.", "numpy._core."]
            .iter()
            .find_map(|package| call.module.strip_prefix(package));
        let packed = match (module, call.name, call.state) {
            (Some("multiarray"), "_reconstruct", Some(state)) => {
                let [_version, shape, dtype, fortran, data] = state.unpack()?;
                let shape = shape.sizes()?;
                let dtype = NumpyDtype::parse(dtype)?;
                if dtype.kind == 'O' {
                    return Ok(Some(Self::Objects { shape, items: data }));
                }
                PackedArray::new(dtype, shape, fortran.size()? != 0, data)?
            }
            (Some("multiarray"), "scalar", _) => {
                let [dtype, data] = call.arguments.unpack()?;
                PackedArray::new(NumpyDtype::parse(dtype)?, Vec::new(), false, data)?
            }
            (Some("numeric"), "_frombuffer", _) => {
                let [data, dtype, shape, order] = call.arguments.unpack()?;
                let packed = PackedArray::new(
                    NumpyDtype::parse(dtype)?,
                    shape.sizes()?,
                    order.name()? == "F",
                    data,
                )?;
                match call.arguments.unpack() {
                    Ok([_, _, _, _, axes]) if order.name()? == "K" => {
                        packed.transposed(&axes.sizes()?)?
                    }
                    _ => packed,
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(Self::Packed(packed)))
    }
}

/// An array whose items are stored in one block of bytes.
pub(super) struct PackedArray<'a> {
    dtype: NumpyDtype,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> PackedArray<'a> {
    fn new(dtype: NumpyDtype, shape: Vec<usize>, fortran: bool, data: Object<'a>) -> Result<Self> {
        let bytes = bytes(data)?;
        ensure!(
            element_count(&shape)?.checked_mul(dtype.size) == Some(bytes.len()),
            "an array of shape {shape:?} has {} bytes of data",
            bytes.len()
        );
        let strides = if fortran {
            (0..shape.len())
                .map(|axis| shape[..axis].iter().product())
                .collect()
        } else {
            row_major_strides(&shape)
        };
        Ok(Self {
            dtype,
            shape,
            strides,
            bytes,
        })
    }

    /// The array with its axes in the order `axes`, as `numpy.transpose` gives it.
    fn transposed(self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        ensure!(
            axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)),
            "an array's order of axes is damaged"
        );
        let pick = |sizes: &[usize]| axes.iter().map(|&axis| sizes[axis]).collect();
        Ok(Self {
            shape: pick(&self.shape),
            strides: pick(&self.strides),
            ..self
        })
    }

    /// The array as numbers, or an error if its dtype is not numeric.
    pub fn into_numbers(self) -> Result<Array<'a>> {
        let Self {
            dtype,
            shape,
            strides,
            bytes,
        } = self;
        Array::new(
            Layout {
                dtype: dtype.to_dtype()?,
                big_endian: dtype.big_endian,
                shape,
                strides,
            },
            bytes,
        )
    }

    /// The elements as strings. Every axis after the first must have size 1.
    pub fn strings(&self) -> Result<Vec<String>> {
        ensure!(
            self.shape.iter().skip(1).all(|&size| size == 1),
            "expected one value for each sample, found the shape {:?}",
            self.shape
        );
        self.bytes
            .chunks(self.dtype.size.max(1))
            .map(|raw| self.dtype.to_text(raw))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::from_latin1;

    #[test]
    fn latin1_is_decoded_as_the_standard_library_would() {
        for pair in (0..=u16::MAX).map(u16::to_le_bytes) {
            for utf8 in [&pair[..1], &pair, &[0xc3, pair[0], pair[1]]] {
                let expected = (str::from_utf8(utf8).ok())
                    .and_then(|text| text.chars().map(|c| u8::try_from(c).ok()).collect());
                assert_eq!(from_latin1(utf8).ok(), expected, "{utf8:x?}");
            }
        }
    }
}
