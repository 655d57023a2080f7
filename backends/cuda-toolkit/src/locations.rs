//! The folders in which CUDA's libraries and headers may be.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

/// A folder under the home folder, with one `pip install --target` folder for each CUDA release.
pub const PIP_TARGETS: &str = ".local/share/orch/cuda";

/// One installation. Components of the same installation are preferred together.
#[derive(Debug, PartialEq, Eq)]
pub struct Location {
    pub library_folders: Vec<PathBuf>,
    pub include_folders: Vec<PathBuf>,
}

impl Location {
    /// A toolkit or a conda environment. Newer conda packages keep the headers under `targets`.
    pub fn prefix(root: &Path) -> Self {
        let target = root.join(format!("targets/{}-linux", env::consts::ARCH));
        Self {
            library_folders: vec![root.join("lib64"), root.join("lib"), target.join("lib")],
            include_folders: vec![root.join("include"), target.join("include")],
        }
    }

    /// The `nvidia-*` wheels in a `site-packages` folder. CUDA 12 has a folder for each wheel, and
    /// later releases share one such as `cu13`.
    pub fn wheels(site_packages: &Path) -> Self {
        let packages = entries(&site_packages.join("nvidia"), "");
        let each = |name| packages.iter().map(|folder| folder.join(name)).collect();
        Self {
            library_folders: each("lib"),
            include_folders: each("include"),
        }
    }

    /// A folder on the loader's path, with the headers that usually go with it: those of a toolkit,
    /// of Debian's `/usr/lib/<triplet>`, and of the CUDA 12 wheels.
    pub fn library_folder(folder: &Path) -> Self {
        let includes = ["../include", "../../include", "../../cuda_runtime/include"];
        Self {
            library_folders: vec![folder.to_owned()],
            include_folders: includes.map(|include| folder.join(include)).to_vec(),
        }
    }

    /// Whether it has a wheel's library folder, such as `nvidia/cublas/lib`.
    pub fn has_wheels(&self) -> bool {
        let mut packages = (self.library_folders.iter()).filter_map(|lib| lib.parent()?.parent());
        packages.any(|folder| folder.ends_with("nvidia"))
    }
}

/// Every location of this process's environment and of the machine. Among equal versions, the
/// earlier location wins.
pub fn all() -> Vec<Location> {
    let mut locations = Vec::new();
    for root in ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(variable) {
        locations.push(Location::prefix(&root));
    }
    for folder in library_path() {
        locations.push(Location::library_folder(&folder));
    }
    for folder in site_packages().into_iter().chain(pip_targets()) {
        locations.push(Location::wheels(&folder));
    }
    let toolkits = (variable("CONDA_PREFIX").into_iter())
        .chain(nvcc_root())
        .chain(entries(Path::new("/usr/local"), "cuda"))
        .chain(entries(Path::new("/opt"), "cuda"));
    for root in toolkits {
        locations.push(Location::prefix(&root));
    }
    for folder in loader_cache_folders() {
        locations.push(Location::library_folder(&folder));
    }
    locations
}

/// The entries of a folder whose names start with `prefix`, sorted by name.
pub fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = all
        .filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// A path from the environment. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

/// The folders in `LD_LIBRARY_PATH`, except those of stubs.
fn library_path() -> Vec<PathBuf> {
    let list = variable("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&list);
    // A toolkit's stubs have the real libraries' names, and are only for linking.
    folders
        .filter(|folder| !folder.ends_with("stubs"))
        .collect()
}

/// The package folders of the active virtualenv, of the active conda environment, and of the
/// Python on `PATH`.
fn site_packages() -> Vec<PathBuf> {
    const PRINT_PATH: &str = "import sys; print('\\n'.join(sys.path))";
    let mut folders = Vec::new();
    for root in ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(variable)
    {
        for python in entries(&root.join("lib"), "python") {
            folders.push(python.join("site-packages"));
        }
    }
    let printed = ["python3", "python"]
        .into_iter()
        .find_map(|python| output_lines(Command::new(python).args(["-c", PRINT_PATH])));
    folders.extend(printed.into_iter().flatten().map(PathBuf::from));
    folders.retain(|folder| !folder.as_os_str().is_empty());
    folders
}

fn pip_targets() -> Vec<PathBuf> {
    env::home_dir().map_or(Vec::new(), |home| entries(&home.join(PIP_TARGETS), ""))
}

/// The toolkit whose `nvcc` is on `PATH`, as after `module load cuda`.
fn nvcc_root() -> Option<PathBuf> {
    let path = variable("PATH")?;
    let nvcc = env::split_paths(&path).find_map(|bin| bin.join("nvcc").canonicalize().ok())?;
    Some(nvcc.parent()?.parent()?.to_owned())
}

/// The folders in which the loader's cache has NVRTC or cuBLAS.
fn loader_cache_folders() -> Vec<PathBuf> {
    let lines = output_lines(Command::new("/sbin/ldconfig").arg("-p")).unwrap_or_default();
    let mut folders: Vec<PathBuf> = lines
        .iter()
        .filter(|line| line.contains("libnvrtc.so") || line.contains("libcublas.so"))
        .filter_map(|line| Path::new(line.split_once(" => ")?.1).parent())
        .map(Path::to_owned)
        .collect();
    folders.dedup();
    folders
}

/// What a program prints, if it starts and succeeds.
fn output_lines(command: &mut Command) -> Option<Vec<String>> {
    let output = command.stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().map(str::to_owned).collect();
    output.status.success().then_some(lines)
}
