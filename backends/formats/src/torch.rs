//! PyTorch's `.pt` files: an uncompressed zip of one pickle and the storages that it names.

use std::collections::{BTreeMap, HashMap};
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use crate::array::{Array, Layout, Number};
use crate::files::{self, wrong_file};
use crate::pickle::{Call, Object, Pickle};

/// A tensor's values as float32, in C order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The size of each axis; none for a scalar.
    pub shape: Vec<usize>,
    /// The elements.
    pub values: Vec<f32>,
}

/// A checkpoint: a flat dict of tensors. A tensor is read only when it is asked for.
#[derive(Debug)]
pub struct StateDictFile {
    map: Mmap,
    tensors: BTreeMap<String, Stored>,
}

impl StateDictFile {
    /// Maps a file written by `torch.save`, whichever device its tensors were on.
    pub fn open(path: &Path) -> Result<Self> {
        files::read_mapped(path, |map| {
            let contents = TorchFile::parse(&map)?;
            let mut tensors = BTreeMap::new();
            for (name, value) in contents.root().entries()? {
                let name = name.name()?;
                let stored = contents
                    .locate(value)
                    .with_context(|| format!("in `{name}`"))?;
                ensure!(
                    tensors.insert(name.to_owned(), stored).is_none(),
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
            .map(|stored| &stored.layout.shape[..])
    }

    /// Reads a tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self
            .tensors
            .get(name)
            .with_context(|| format!("the checkpoint has no tensor `{name}`"))?;
        let array = stored.array(&self.map)?;
        Ok(Tensor {
            shape: array.shape().to_vec(),
            values: array.to_vec(),
        })
    }
}

/// Where a tensor lies in its file.
#[derive(Debug)]
struct Stored {
    layout: Layout,
    bytes: Range<usize>,
}

impl Stored {
    fn array<'a>(&self, file: &'a [u8]) -> Result<Array<'a>> {
        let bytes = file
            .get(self.bytes.clone())
            .context("a tensor starts beyond its storage")?;
        Array::new(self.layout.clone(), bytes.into())
    }
}

/// Any `.pt` file: its pickle, and the means to read the tensors in it.
pub struct TorchFile<'a> {
    file: &'a [u8],
    pickle: Pickle<'a>,
    /// By their path below the archive's one folder.
    members: HashMap<String, Range<usize>>,
}

impl<'a> TorchFile<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        if !file.starts_with(b"PK") {
            return Err(wrong_file(file, "an archive of PyTorch 1.6 or later"));
        }
        let members = members(file)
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

    pub fn root(&self) -> Object<'_> {
        self.pickle.root()
    }

    pub fn array(&self, tensor: Object) -> Result<Array<'a>> {
        self.locate(tensor)?.array(self.file)
    }

    fn locate(&self, mut tensor: Object) -> Result<Stored> {
        if let Some(Call {
            module: "torch._utils",
            name: "_rebuild_parameter",
            arguments,
            ..
        }) = tensor.call()
        {
            [tensor] = arguments.first()?;
        }
        let Some(Call {
            module: "torch._utils",
            name: "_rebuild_tensor_v2",
            arguments,
            ..
        }) = tensor.call()
        else {
            return Err(tensor.mismatch("a tensor"));
        };
        let [storage, offset, shape, strides] = arguments.first()?;
        let [_tag, class, key] = storage.persistent_id()?.first()?;
        let number = storage_number(class)?;
        let member = format!("data/{}", key.name()?);
        let whole = self
            .members
            .get(&member)
            .with_context(|| format!("the archive has no {member:?}"))?;
        let stored = Stored {
            layout: Layout {
                number,
                big_endian: false,
                shape: shape.sizes()?,
                strides: strides.sizes()?,
            },
            bytes: whole
                .start
                .saturating_add(offset.size()?.saturating_mul(number.size()))
                ..whole.end,
        };
        stored.array(self.file)?;
        Ok(stored)
    }
}

fn members(file: &[u8]) -> Result<HashMap<String, Range<usize>>> {
    // Searching for an archive that starts later would scan the file once for each false ending.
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

fn storage_number(class: Object) -> Result<Number> {
    let Some(("torch", name)) = class.global() else {
        return Err(class.mismatch("a storage class"));
    };
    Ok(match name {
        "HalfStorage" => Number::F16,
        "BFloat16Storage" => Number::Bf16,
        "FloatStorage" => Number::F32,
        "DoubleStorage" => Number::F64,
        "CharStorage" => Number::I8,
        "ShortStorage" => Number::I16,
        "IntStorage" => Number::I32,
        "LongStorage" => Number::I64,
        "ByteStorage" | "BoolStorage" => Number::U8,
        _ => bail!("tensors in a {name:?} are not supported"),
    })
}

#[deprecated(note = "use StateDictFile")]
pub type Archive = StateDictFile;
