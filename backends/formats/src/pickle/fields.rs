//! A field's numbers or strings, from an array or from the lists that NumPy would convert to one.

use anyhow::{Context, Result, ensure};

use super::numpy::{Ndarray, Packed, bytes};
use super::{Node, Object};
use crate::array::{Array, MAX_AXES, element_count};

/// How deeply lists may nest: samples, steps, features and the numbers themselves.
const MAX_DEPTH: usize = 4;
/// A field that has to be copied may take this many times the size of its file, and the spare bytes.
const EXPANSION: usize = 4;
const SPARE_BYTES: usize = 1 << 20;

/// The numbers of an array, which stay in the file, or of nested lists, which are copied.
pub fn numbers(object: Object<'_>) -> Result<Array<'_>> {
    if let Some(Ndarray::Packed(packed)) = Ndarray::recognise(object)? {
        return packed.into_numbers();
    }
    let mut flat = Flat {
        bytes: Vec::new(),
        budget: Budget::of(object),
    };
    let shape = flat.append(object, MAX_DEPTH)?;
    Array::from_float_bytes(shape, flat.bytes)
}

/// The items of a list or an array of strings or whole numbers, as text.
pub fn strings(object: Object<'_>) -> Result<Vec<String>> {
    let list = match Ndarray::recognise(object)? {
        Some(Ndarray::Packed(packed)) => return packed.strings(),
        Some(Ndarray::Objects { shape, items }) => {
            ensure!(
                shape.first() == Some(&items.items()?.len()),
                "expected one value for each sample, found the shape {shape:?}"
            );
            items
        }
        None => object,
    };
    let mut budget = Budget::of(object);
    let string = |item: Object| -> Result<String> {
        let text = match (item.node(), Ndarray::recognise(item)?) {
            (Node::Int(value), _) => value.to_string(),
            (_, Some(Ndarray::Packed(scalar))) if scalar.shape.is_empty() => {
                budget.spend(scalar.bytes.len())?;
                scalar.strings()?.concat()
            }
            (Node::Call { .. }, None) => {
                let bytes = bytes(item).map_err(|_| item.mismatch("a string"))?;
                String::from_utf8(bytes.into_owned())?
            }
            _ => item.text()?.to_owned(),
        };
        budget.spend(text.len()).map(|()| text)
    };
    list.items()?.map(string).collect()
}

/// The number of [`strings`] in a list or an array.
pub fn len(object: Object<'_>) -> Result<usize> {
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
        Self(EXPANSION * object.pickle.size + SPARE_BYTES)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = (self.0.checked_sub(bytes))
            .context("its lists expand to far more than the file's size")?;
        Ok(())
    }
}

/// The numbers of nested lists, as little-endian float32.
struct Flat {
    bytes: Vec<u8>,
    budget: Budget,
}

impl Flat {
    /// Appends an object's numbers, and gives its shape.
    fn append(&mut self, object: Object, depth: usize) -> Result<Vec<usize>> {
        ensure!(depth > 0, "its lists are nested too deeply");
        self.budget.spend(size_of::<f32>())?;
        match (object.node(), Ndarray::recognise(object)?) {
            (_, Some(Ndarray::Packed(packed))) => {
                let copied = element_count(&packed.shape)?.saturating_mul(size_of::<f32>());
                self.budget.spend(copied.max(packed.bytes.len()))?;
                let array = packed.into_numbers()?;
                self.extend(array.to_vec());
                return Ok(array.shape().to_vec());
            }
            (_, Some(Ndarray::Objects { mut shape, items })) => {
                let listed = self.append_items(items, depth)?;
                ensure!(
                    listed[0] == element_count(&shape)?,
                    "an object array is damaged"
                );
                shape.extend(&listed[1..]);
                return Ok(shape);
            }
            (Node::Sequence(_), _) => return self.append_items(object, depth),
            (&Node::Int(value), _) => self.extend([value as f32]),
            (&Node::Float(value), _) => self.extend([value as f32]),
            _ => return Err(object.mismatch("numbers")),
        }
        Ok(Vec::new())
    }

    fn append_items(&mut self, list: Object, depth: usize) -> Result<Vec<usize>> {
        let (mut count, mut inner) = (0, None);
        for item in list.items()? {
            let (added, own) = match item.node() {
                Node::Floats(floats) if depth > 1 => {
                    self.budget.spend(floats.size())?;
                    self.extend(floats.values().map(|value| value as f32));
                    (floats.values().count(), Vec::new())
                }
                _ => (1, self.append(item, depth - 1)?),
            };
            count += added;
            let first = inner.get_or_insert_with(|| own.clone());
            ensure!(
                own == *first,
                "its items have the different shapes {first:?} and {own:?}: pad them to one length"
            );
        }
        let shape = [vec![count], inner.unwrap_or_default()].concat();
        ensure!(
            shape.len() <= MAX_AXES,
            "an array has more than {MAX_AXES} axes"
        );
        Ok(shape)
    }

    fn extend(&mut self, values: impl IntoIterator<Item = f32>) {
        for value in values {
            self.bytes.extend_from_slice(&value.to_le_bytes());
        }
    }
}
