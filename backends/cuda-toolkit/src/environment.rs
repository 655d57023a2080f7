//! The variables under which a new process uses one toolkit.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::cache::CacheFolder;
use crate::ffi::Loaded;
use crate::locations::variable;
use crate::{Component, Error, Toolkit};

impl Toolkit {
    /// The variables under which a new process uses exactly this set. In such a process,
    /// [`Self::find`] gives the same set and this function the same values.
    ///
    /// - `CUDA_PATH` is a folder of links to the set, which this function creates.
    /// - `LD_LIBRARY_PATH` is that folder's `lib`, followed by this process's path.
    /// - `ORCH_KERNEL_CACHE` is [`Self::kernel_cache`], or empty if there is none.
    pub fn environment(&self) -> Result<Vec<(&'static str, OsString)>, Error> {
        let failed = |message: String| {
            let hint = "set XDG_CACHE_HOME to a folder that you can write to";
            Error::new(Component::Cache, message, hint)
        };
        let cache = CacheFolder::find()
            .ok_or_else(|| failed("no cache folder can be written".to_owned()))?;
        let root = self.link_into(&cache.path).map_err(|error| {
            let folder = cache.path.display();
            failed(format!(
                "cannot link CUDA's libraries into {folder}: {error}"
            ))
        })?;
        let inherited = variable("LD_LIBRARY_PATH");
        let library_path = prepend(&root.join("lib"), inherited.as_deref());
        let kernel_cache = self.kernel_cache().unwrap_or_default();
        Ok(vec![
            ("CUDA_PATH", root.into()),
            ("LD_LIBRARY_PATH", library_path),
            ("ORCH_KERNEL_CACHE", kernel_cache.into()),
        ])
    }

    /// The folder for kernels compiled with this set; `None` if no local file system can be written.
    /// CubeCL's own key leaves out the compiler, whose PTX an older driver would refuse.
    pub fn kernel_cache(&self) -> Option<PathBuf> {
        let cache = CacheFolder::find().filter(|cache| cache.is_local)?;
        let nvrtc = self.nvrtc.version;
        let headers = self.headers.version;
        let name = format!("kernels/nvrtc-{nvrtc}-headers-{headers}");
        Some(cache.path.join(name))
    }

    /// Lays the set out as a toolkit under `cache`, and returns its root.
    ///
    /// cudarc tries the unversioned name along the whole path before any versioned one, so only an
    /// unversioned link outranks every other installation.
    pub(crate) fn link_into(&self, cache: &Path) -> io::Result<PathBuf> {
        let mut links = BTreeMap::from([("include".to_owned(), &self.headers.folder)]);
        for (name, library) in [("nvrtc", &self.nvrtc), ("cublas", &self.cublas)] {
            links.insert(format!("lib/lib{name}.so"), &library.file);
            for (name, file) in &library.dependencies {
                links.insert(format!("lib/{name}"), file);
            }
        }
        // The folder is named by its contents, so processes that race create the same links.
        let mut hasher = blake3::Hasher::new();
        for (name, target) in &links {
            hasher.update(name.as_bytes()).update(&[0]);
            hasher.update(target.as_os_str().as_bytes()).update(&[0]);
        }
        let root = cache.join("cuda").join(&hasher.finalize().to_hex()[..16]);
        fs::create_dir_all(root.join("lib"))?;
        for (name, target) in links {
            match symlink(target, root.join(name)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                linked => linked?,
            }
        }
        Ok(root)
    }
}

/// Loads cuBLAS as cudarc will, in a process under [`Toolkit::environment`]. cudarc itself would
/// pass over a broken copy and try other installations.
pub fn load_cublas() -> Result<(), Error> {
    Loaded::open("libcublas.so").map(drop).map_err(|cause| {
        let message = format!("cannot load cuBLAS: {cause}");
        Error::new(Component::Cublas, message, "reinstall cuBLAS")
    })
}

/// A search path with `folder` first, and nowhere else.
fn prepend(folder: &Path, path: Option<&Path>) -> OsString {
    let mut joined = OsString::from(folder);
    for other in path.into_iter().flat_map(env::split_paths) {
        if other != folder {
            joined.push(":");
            joined.push(other);
        }
    }
    joined
}
