//! Reads a pickled NumPy array, or the equivalent nested lists, as numbers or strings.

use anyhow::{Context, Result, ensure};

use super::numpy::{Ndarray, PackedArray, bytes};
use super::{Node, Object};
use crate::array::{Array, MAX_AXES, element_count};

/// The maximum depth: three levels of lists, and the numbers in them.
const MAX_DEPTH: usize = 4;
/// A copy may take this many times the file's size, plus `EXTRA_BYTES`.
const MAX_EXPANSION: usize = 4;
const EXTRA_BYTES: usize = 1 << 20;

/// Reads an array or nested lists of numbers. An array's data stays in the file; lists are copied.
pub fn numbers(object: Object<'_>) -> Result<Array<'_>> {
    if let Some(Ndarray::Packed(packed)) = Ndarray::recognise(object)? {
        return packed.into_numbers();
    }
    let mut flattener = Flattener {
        bytes: Vec::new(),
        budget: CopyBudget::for_file_of(object),
    };
    let shape = flattener.append(object, MAX_DEPTH)?;
    Array::from_float_bytes(shape, flattener.bytes)
}

/// Reads a list or an array of strings or integers, as strings.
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
    let mut budget = CopyBudget::for_file_of(object);
    let string = |item: Object| -> Result<String> {
        let text = match (item.node(), Ndarray::recognise(item)?) {
            (Node::Int(value), _) => value.to_string(),
            (_, Some(Ndarray::Packed(scalar))) if scalar.shape.is_empty() => {
                budget.spend(scalar.bytes.len())?;
                scalar.strings()?.concat()
            }
            (Node::Call { .. }, None) => {
                let bytes = bytes(item).map_err(|_| item.type_error("a string"))?;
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
        Some(Ndarray::Packed(PackedArray { shape, .. }) | Ndarray::Objects { shape, .. }) => shape
            .first()
            .copied()
            .context("expected an array, found a single value"),
        None => Ok(object.items()?.len()),
    }
}

/// The bytes that reading a field may still copy. A list can refer to one object many times, so
/// without a limit a small file could expand to a huge array.
struct CopyBudget(usize);

impl CopyBudget {
    fn for_file_of(object: Object) -> Self {
        Self(MAX_EXPANSION * object.pickle.size + EXTRA_BYTES)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = (self.0.checked_sub(bytes))
            .context("its lists expand to far more than the file's size")?;
        Ok(())
    }
}

/// Collects the numbers of nested lists as little-endian float32.
struct Flattener {
    bytes: Vec<u8>,
    budget: CopyBudget,
}

impl Flattener {
    /// Appends an object's numbers, and returns its shape.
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
                let list_shape = self.append_items(items, depth)?;
                ensure!(
                    list_shape[0] == element_count(&shape)?,
                    "an object array is damaged"
                );
                shape.extend(&list_shape[1..]);
                return Ok(shape);
            }
            (Node::Sequence(_), _) => return self.append_items(object, depth),
            (&Node::Int(value), _) => self.extend([value as f32]),
            (&Node::Float(value), _) => self.extend([value as f32]),
            _ => return Err(object.type_error("numbers")),
        }
        Ok(Vec::new())
    }

    /// Appends the numbers in a list's items, which must all have one shape. Returns the list's shape.
    fn append_items(&mut self, list: Object, depth: usize) -> Result<Vec<usize>> {
        let mut count = 0;
        let mut first_shape = None;
        for item in list.items()? {
            let (added, item_shape) = match item.node() {
                Node::Floats(floats) if depth > 1 => {
                    self.budget.spend(floats.size())?;
                    self.extend(floats.values().map(|value| value as f32));
                    (floats.values().count(), Vec::new())
                }
                _ => (1, self.append(item, depth - 1)?),
            };
            count += added;
            let first = first_shape.get_or_insert_with(|| item_shape.clone());
            ensure!(
                item_shape == *first,
                "its items have the different shapes {first:?} and {item_shape:?}: pad them to one length"
            );
        }
        let shape = [vec![count], first_shape.unwrap_or_default()].concat();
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
