//! NumPy arrays and scalars in a pickle, and the lists that NumPy would convert to arrays.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use super::{Call, Node, Object};
use crate::array::{Array, Layout, Number, element_count, row_major};

/// How deeply lists may nest: samples, steps, features and the numbers themselves.
const MAX_DEPTH: usize = 4;
/// What a field that has to be copied may take beyond the size of its file.
const SPARE_BYTES: usize = 64 << 20;

/// The numbers of an array, which stay in the file, or of nested lists, which are copied.
pub(crate) fn numbers(object: Object<'_>) -> Result<Array<'_>> {
    match Ndarray::recognise(object)? {
        Some(Ndarray::Packed(packed)) => packed.into_numbers(),
        _ => {
            let mut values = Vec::new();
            let shape = flatten(object, MAX_DEPTH, &mut values, &mut Budget::of(object))?;
            Array::from_values(shape, &values)
        }
    }
}

/// The items of a list or an array of strings or whole numbers, as text.
pub(crate) fn strings(object: Object<'_>) -> Result<Vec<String>> {
    let list = match Ndarray::recognise(object)? {
        Some(Ndarray::Packed(packed)) => return packed.strings(),
        Some(Ndarray::Objects { items, .. }) => items,
        None => object,
    };
    let mut budget = Budget::of(object);
    let string = |item: Object| -> Result<String> {
        let text = match (item.node(), Ndarray::recognise(item)?) {
            (Node::Int(value), _) => value.to_string(),
            (_, Some(Ndarray::Packed(scalar))) if scalar.shape.is_empty() => {
                budget.spend(scalar.bytes.len())?;
                scalar.dtype.string(&scalar.bytes)?
            }
            (Node::Call { .. }, None) => String::from_utf8(
                bytes(item)
                    .map_err(|_| item.mismatch("a string"))?
                    .into_owned(),
            )?,
            _ => item.text()?.to_owned(),
        };
        budget.spend(text.len()).map(|()| text)
    };
    list.items()?.map(string).collect()
}

/// The length of a list, or of an array's first axis.
pub(crate) fn len(object: Object<'_>) -> Result<usize> {
    match Ndarray::recognise(object)? {
        Some(Ndarray::Packed(Packed { shape, .. }) | Ndarray::Objects { shape, .. }) => shape
            .first()
            .copied()
            .context("expected an array, found a single value"),
        None => Ok(object.items()?.len()),
    }
}

/// A list can hold one object many times over, so a small file could describe a huge array.
struct Budget(usize);

impl Budget {
    fn of(object: Object) -> Self {
        Self(object.pickle.size + SPARE_BYTES)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = self
            .0
            .checked_sub(bytes)
            .context("its lists expand to far more than the file's size")?;
        Ok(())
    }
}

/// Appends an object's numbers to `values`, and returns its shape.
fn flatten(
    object: Object,
    depth: usize,
    values: &mut Vec<f32>,
    budget: &mut Budget,
) -> Result<Vec<usize>> {
    ensure!(depth > 0, "its lists are nested too deeply");
    budget.spend(size_of::<f32>())?;
    let (mut shape, list) = match (object.node(), Ndarray::recognise(object)?) {
        (_, Some(Ndarray::Packed(packed))) => {
            budget.spend(packed.bytes.len())?;
            let array = packed.into_numbers()?;
            values.extend(array.to_vec());
            return Ok(array.shape().to_vec());
        }
        (_, Some(Ndarray::Objects { shape, items })) => (shape, items),
        (Node::Sequence(items), _) => (vec![items.len()], object),
        _ => {
            values.push(number(object)? as f32);
            return Ok(Vec::new());
        }
    };
    let mut inner = None;
    for item in list.items()? {
        let own = flatten(item, depth - 1, values, budget)?;
        let first = inner.get_or_insert_with(|| own.clone());
        ensure!(
            own == *first,
            "its items have the different shapes {first:?} and {own:?}: pad them to one length"
        );
    }
    shape.extend(inner.unwrap_or_default());
    Ok(shape)
}

fn number(object: Object) -> Result<f64> {
    match *object.node() {
        Node::Int(value) => Ok(value as f64),
        Node::Float(value) => Ok(value),
        _ => Err(object.mismatch("numbers")),
    }
}

/// Protocol 2 has no bytes, and spells them as Latin-1 text. Only those are copied.
fn bytes(object: Object<'_>) -> Result<Cow<'_, [u8]>> {
    match (object.node(), object.call()) {
        (Node::Bytes(bytes), _) => Ok(Cow::Borrowed(bytes)),
        (
            _,
            Some(Call {
                module: "__builtin__" | "builtins",
                name: "bytes",
                ..
            }),
        ) => Ok(Cow::Borrowed(&[])),
        (
            _,
            Some(Call {
                module: "_codecs",
                name: "encode",
                arguments,
                ..
            }),
        ) => {
            let [text, encoding] = arguments.first()?;
            ensure!(
                encoding.text()? == "latin1",
                "bytes are not spelled in Latin-1"
            );
            Ok(text
                .text()?
                .chars()
                .map(u8::try_from)
                .collect::<Result<Vec<_>, _>>()?
                .into())
        }
        _ => Err(object.mismatch("bytes")),
    }
}

/// The type of an array's items: NumPy's letter for its kind, and its size in bytes.
#[derive(Clone, Copy)]
struct Dtype {
    kind: char,
    size: usize,
    big_endian: bool,
}

impl Dtype {
    fn parse(object: Object) -> Result<Self> {
        let Some(Call {
            module: "numpy",
            name: "dtype",
            arguments,
            state: Some(state),
        }) = object.call()
        else {
            return Err(object.mismatch("a plain NumPy dtype"));
        };
        let ([code], [_version, order]) = (arguments.first()?, state.first()?);
        let mut code = code.text()?.chars();
        let (Some(kind), Ok(count)) = (code.next(), code.as_str().parse::<u32>()) else {
            bail!("a dtype is damaged");
        };
        let size = count as usize * if kind == 'U' { size_of::<char>() } else { 1 };
        Ok(Self {
            kind,
            size,
            big_endian: order.text()? == ">",
        })
    }

    fn number(self) -> Result<Number> {
        Ok(match (self.kind, self.size) {
            ('f', 2) => Number::F16,
            ('f', 4) => Number::F32,
            ('f', 8) => Number::F64,
            ('i', 1) => Number::I8,
            ('i', 2) => Number::I16,
            ('i', 4) => Number::I32,
            ('i', 8) => Number::I64,
            ('u' | 'b', 1) => Number::U8,
            ('u', 2) => Number::U16,
            ('u', 4) => Number::U32,
            ('u', 8) => Number::U64,
            ('U' | 'S', _) => bail!("expected numbers, found strings"),
            (kind, size) => bail!(
                "expected real numbers, found the dtype {:?}",
                format!("{kind}{size}")
            ),
        })
    }

    /// Up to eight bytes as an unsigned number.
    fn word(self, raw: &[u8]) -> u64 {
        let append = |word: u64, &byte: &u8| word << 8 | u64::from(byte);
        if self.big_endian {
            raw.iter().fold(0, append)
        } else {
            raw.iter().rfold(0, append)
        }
    }

    /// One item as text.
    fn string(self, raw: &[u8]) -> Result<String> {
        let padded: String = match (self.kind, self.size) {
            ('U', _) => raw
                .chunks(size_of::<char>())
                .map(|unit| char::try_from(self.word(unit) as u32))
                .collect::<Result<_, _>>()?,
            ('S', _) => String::from_utf8(raw.to_vec())?,
            ('u', 1..=8) => self.word(raw).to_string(),
            ('i', size @ 1..=8) => {
                let unused_bits = 64 - 8 * size;
                ((self.word(raw) << unused_bits).cast_signed() >> unused_bits).to_string()
            }
            _ => bail!("expected strings or whole numbers"),
        };
        Ok(padded.trim_end_matches('\0').to_owned())
    }
}

/// An array, or a scalar as an array without axes.
enum Ndarray<'a> {
    Packed(Packed<'a>),
    /// An array of Python objects, which `items` lists in C order.
    Objects {
        shape: Vec<usize>,
        items: Object<'a>,
    },
}

impl<'a> Ndarray<'a> {
    /// This is the list of NumPy's callables that mean anything here.
    fn recognise(object: Object<'a>) -> Result<Option<Self>> {
        let Some(call) = object.call() else {
            return Ok(None);
        };
        let module = ["numpy.core.", "numpy._core."]
            .iter()
            .find_map(|package| call.module.strip_prefix(package));
        let packed = match (module, call.name, call.state) {
            (Some("multiarray"), "_reconstruct", Some(state)) => {
                let [_version, shape, dtype, fortran, data] = state.first()?;
                let (shape, dtype) = (shape.sizes()?, Dtype::parse(dtype)?);
                if dtype.kind == 'O' {
                    ensure!(
                        data.items()?.len() == element_count(&shape)?,
                        "an object array is damaged"
                    );
                    return Ok(Some(Self::Objects { shape, items: data }));
                }
                Packed::new(dtype, shape, fortran.size()? != 0, data)?
            }
            (Some("multiarray"), "scalar", _) => {
                let [dtype, data] = call.arguments.first()?;
                Packed::new(Dtype::parse(dtype)?, Vec::new(), false, data)?
            }
            (Some("numeric"), "_frombuffer", _) => {
                let [data, dtype, shape, order] = call.arguments.first()?;
                let packed = Packed::new(
                    Dtype::parse(dtype)?,
                    shape.sizes()?,
                    order.text()? == "F",
                    data,
                )?;
                match call.arguments.first() {
                    Ok([_, _, _, _, axes]) if order.text()? == "K" => {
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

/// An array whose items lie in one run of bytes.
struct Packed<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    strides: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Packed<'a> {
    fn new(dtype: Dtype, shape: Vec<usize>, fortran: bool, data: Object<'a>) -> Result<Self> {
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
            row_major(&shape)
        };
        Ok(Self {
            dtype,
            shape,
            strides,
            bytes,
        })
    }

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

    fn into_numbers(self) -> Result<Array<'a>> {
        let Self {
            dtype,
            shape,
            strides,
            bytes,
        } = self;
        Array::new(
            Layout {
                number: dtype.number()?,
                big_endian: dtype.big_endian,
                shape,
                strides,
            },
            bytes,
        )
    }

    fn strings(&self) -> Result<Vec<String>> {
        ensure!(
            self.shape.iter().skip(1).all(|&size| size == 1),
            "expected one value for each sample, found the shape {:?}",
            self.shape
        );
        self.bytes
            .chunks(self.dtype.size.max(1))
            .map(|raw| self.dtype.string(raw))
            .collect()
    }
}
