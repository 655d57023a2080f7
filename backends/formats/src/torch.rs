//! PyTorch's `.pt` files: an uncompressed zip of one pickle and the storages that it names.

use std::collections::{BTreeMap, HashMap};
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use crate::array::{Array, Dtype, Layout};
use crate::files::{self, wrong_format_error};
use crate::pickle::{Call, Object, Pickle};

/// A tensor's values as float32, in C order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The size of each axis; none for a scalar.
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// A `.pt` file that holds a state dict: a flat dict of tensors. Tensors are read on demand.
#[derive(Debug)]
pub struct StateDictFile {
    map: Mmap,
    tensors: BTreeMap<String, TensorLocation>,
}

impl StateDictFile {
    /// Maps a file written by `torch.save`, whichever device its tensors were on.
    pub fn open(path: &Path) -> Result<Self> {
        files::read_mapped(path, |map| {
            let file = TorchFile::parse(&map)?;
            let mut tensors = BTreeMap::new();
            for (name, value) in file.root().entries()? {
                let name = name.name()?;
                let location = file.locate(value).with_context(|| format!("in `{name}`"))?;
                ensure!(
                    tensors.insert(name.to_owned(), location).is_none(),
                    "`{name}` is repeated"
                );
            }
            Ok(Self { map, tensors })
        })
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A tensor's shape, if there is one of that name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors
            .get(name)
            .map(|location| &location.layout.shape[..])
    }

    /// Reads a tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let location = self
            .tensors
            .get(name)
            .with_context(|| format!("the checkpoint has no tensor `{name}`"))?;
        let array = location.array(&self.map)?;
        Ok(Tensor {
            shape: array.shape().to_vec(),
            values: array.to_vec(),
        })
    }
}

/// A tensor's layout and byte range in its file.
#[derive(Debug)]
struct TensorLocation {
    layout: Layout,
    bytes: Range<usize>,
}

impl TensorLocation {
    /// A view of the tensor in the bytes of its file.
    fn array<'a>(&self, file: &'a [u8]) -> Result<Array<'a>> {
        let bytes = file
            .get(self.bytes.clone())
            .context("a tensor starts beyond its storage")?;
        Array::new(self.layout.clone(), bytes.into())
    }
}

/// A parsed `.pt` file with any content, such as nested dicts of tensors and lists.
pub struct TorchFile<'a> {
    file: &'a [u8],
    pickle: Pickle<'a>,
    /// The byte range of each zip member, by its path below the archive's top folder.
    members: HashMap<String, Range<usize>>,
}

impl<'a> TorchFile<'a> {
    /// Lists the members of the archive in `file`, and parses its pickle.
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        if !file.starts_with(b"PK") {
            return Err(wrong_format_error(
                file,
                "an archive of PyTorch 1.6 or later",
            ));
        }
        let members = zip_members(file)
            .context("the archive is damaged, or its download or copy is incomplete")?;
        let member = |name| members.get(name).map(|bytes| &file[bytes.clone()]);
        ensure!(
            member("byteorder").is_none_or(|order| order == b"little"),
            "it was saved on a big-endian machine"
        );
        let pickle =
            Pickle::parse(member("data.pkl").context("it is a zip archive, but not PyTorch's")?)?;
        Ok(Self {
            file,
            pickle,
            members,
        })
    }

    /// The object that was saved.
    pub fn root(&self) -> Object<'_> {
        self.pickle.root()
    }

    /// The array behind a tensor object of this file's pickle.
    pub fn array(&self, tensor: Object) -> Result<Array<'a>> {
        self.locate(tensor)?.array(self.file)
    }

    /// Finds a tensor's data, and checks that the data is within the file.
    fn locate(&self, mut tensor: Object) -> Result<TensorLocation> {
        if let Some(Call {
            module: "torch._utils",
            name: "_rebuild_parameter",
            arguments,
            ..
        }) = tensor.call()
        {
            [tensor] = arguments.unpack()?;
        }
        let Some(Call {
            module: "torch._utils",
            name: "_rebuild_tensor_v2",
            arguments,
            ..
        }) = tensor.call()
        else {
            return Err(tensor.type_error("a tensor"));
        };
        let [storage, offset, shape, strides] = arguments.unpack()?;
        let [_tag, class, key] = storage.persistent_id()?.unpack()?;
        let dtype = storage_dtype(class)?;
        let member = format!("data/{}", key.name()?);
        let storage = self
            .members
            .get(&member)
            .with_context(|| format!("the archive has no {member:?}"))?;
        let location = TensorLocation {
            layout: Layout {
                dtype,
                big_endian: false,
                shape: shape.sizes()?,
                strides: strides.sizes()?,
            },
            bytes: storage
                .start
                .saturating_add(offset.size()?.saturating_mul(dtype.size()))
                ..storage.end,
        };
        location.array(self.file)?;
        Ok(location)
    }
}

/// Lists the byte ranges of an uncompressed zip's members.
fn zip_members(file: &[u8]) -> Result<HashMap<String, Range<usize>>> {
    // With an unknown offset, the zip crate would rescan the file for each false end-of-archive
    // signature.
    let config = Config {
        archive_offset: ArchiveOffset::Known(0),
    };
    let mut zip = ZipArchive::with_config(config, Cursor::new(file))?;
    let mut members = HashMap::new();
    for index in 0..zip.len() {
        let member = zip.by_index_raw(index)?;
        let Some((_folder, name)) = member.name().split_once('/') else {
            continue;
        };
        ensure!(
            member.compression() == CompressionMethod::Stored,
            "{name:?} is compressed, which `torch.save` never does"
        );
        let start = usize::try_from(member.data_start())?;
        let end = start.saturating_add(usize::try_from(member.size())?);
        ensure!(end <= file.len(), "{name:?} ends beyond the file");
        members.insert(name.to_owned(), start..end);
    }
    Ok(members)
}

/// The element type of a storage class such as `torch.FloatStorage`.
fn storage_dtype(class: Object) -> Result<Dtype> {
    let Some(("torch", name)) = class.global() else {
        return Err(class.type_error("a storage class"));
    };
    Ok(match name {
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::Bf16,
        "FloatStorage" => Dtype::F32,
        "DoubleStorage" => Dtype::F64,
        "CharStorage" => Dtype::I8,
        "ShortStorage" => Dtype::I16,
        "IntStorage" => Dtype::I32,
        "LongStorage" => Dtype::I64,
        "ByteStorage" | "BoolStorage" => Dtype::U8,
        _ => bail!("tensors in a {name:?} are not supported"),
    })
}
