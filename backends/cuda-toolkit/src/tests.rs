use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::locations::Location;
use crate::{Component, Error, Toolkit, Version, cache, pip};

const ADA: Option<Version> = Some(Version::new(8, 9));

fn version(text: &str) -> Version {
    let (major, minor) = text.split_once('.').unwrap();
    Version::new(major.parse().unwrap(), minor.parse().unwrap())
}

/// A folder in which to lay out installations.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn library(&self, name: &str, release: &str) {
        let Version { major, minor } = version(release);
        self.write(name, "");
        let status = Command::new("cc")
            .args(["-shared", "-fPIC"])
            .args([format!("-DMAJOR={major}"), format!("-DMINOR={minor}")])
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stub.c"))
            .arg("-o")
            .arg(self.path(name))
            .status();
        assert!(status.unwrap().success());
    }

    fn headers(&self, folder: &str, release: &str) {
        let Version { major, minor } = version(release);
        let define = format!("#define CUDART_VERSION  {}\n", major * 1000 + minor * 10);
        self.write(&format!("{folder}/cuda_runtime_api.h"), &define);
        self.write(&format!("{folder}/cuda_bf16.h"), "");
    }

    /// A toolkit whose cuBLAS is an empty file, so that a search that loaded it would fail.
    fn toolkit(&self, root: &str, release: &str) -> Location {
        let file = format!("libnvrtc.so.{release}.1");
        self.library(&format!("{root}/lib64/{file}"), release);
        symlink(file, self.path(&format!("{root}/lib64/libnvrtc.so"))).unwrap();
        self.write(&format!("{root}/lib64/libcublas.so.{release}.5.8"), "");
        self.headers(&format!("{root}/include"), release);
        Location::prefix(&self.path(root))
    }

    /// The NVRTC, runtime and cuBLAS wheels, in the layout of their release.
    fn wheels(&self, site: &str, release: &str) -> Location {
        let Version { major, minor } = version(release);
        let [nvrtc, runtime, cublas] = match major {
            12 => ["cuda_nvrtc", "cuda_runtime", "cublas"],
            _ => ["cu13"; 3],
        }
        .map(|folder| format!("{site}/nvidia/{folder}"));
        self.library(&format!("{nvrtc}/lib/libnvrtc.so.{major}"), release);
        self.library(
            &format!("{nvrtc}/lib/libnvrtc-builtins.so.{release}"),
            release,
        );
        self.headers(&format!("{runtime}/include"), release);
        self.write(&format!("{cublas}/lib/libcublas.so.{major}"), "");
        self.write(&format!("{cublas}/lib/libcublasLt.so.{major}"), "");
        self.write(
            &format!("{cublas}/include/cublas_api.h"),
            &format!("#define CUBLAS_VER_MAJOR {major}\n#define CUBLAS_VER_MINOR {minor}\n"),
        );
        Location::wheels(&self.path(site))
    }
}

fn find(locations: &[Location], driver: &str) -> Result<Toolkit, Error> {
    Toolkit::find_in(locations, version(driver), ADA)
}

fn versions(toolkit: &Toolkit) -> [Version; 3] {
    [
        toolkit.nvrtc.version,
        toolkit.headers.version,
        toolkit.cublas.version,
    ]
}

#[test]
fn the_newest_set_that_fits_the_driver_and_the_gpu_is_chosen() {
    let machine = Machine::new();
    let locations = [
        machine.toolkit("ancient", "11.8"),
        machine.toolkit("old", "12.1"),
        machine.wheels("site", "12.4"),
        machine.toolkit("new", "12.8"),
        machine.wheels("newest", "13.0"),
    ];
    for (driver, gpu, expected) in [
        ("12.2", "8.9", Some("12.1")),
        ("12.4", "8.9", Some("12.4")),
        ("12.9", "8.9", Some("12.8")),
        ("13.1", "8.9", Some("13.0")),
        ("13.0", "7.0", Some("12.8")),
        ("12.8", "12.0", Some("12.8")),
        ("12.6", "12.0", None),
        ("12.0", "8.9", None),
    ] {
        let found = Toolkit::find_in(&locations, version(driver), Some(version(gpu)));
        assert_eq!(
            found.as_ref().ok().map(versions),
            expected.map(|release| [version(release); 3]),
            "driver {driver}, GPU {gpu}: {found:?}"
        );
    }
}

#[test]
fn a_broken_newer_set_gives_way_to_an_older_one() {
    let machine = Machine::new();
    let locations = [
        machine.wheels("new", "13.0"),
        machine.toolkit("old", "12.4"),
    ];
    fs::remove_file(machine.path("new/nvidia/cu13/include/cuda_bf16.h")).unwrap();
    let expected = [version("12.4"); 3];
    assert_eq!(versions(&find(&locations, "13.0").unwrap()), expected);
    let error = find(&locations[..1], "13.0").unwrap_err().to_string();
    assert!(error.contains("cannot open source file"), "{error}");

    let machine = Machine::new();
    let locations = [
        machine.toolkit("new", "12.8"),
        machine.toolkit("old", "12.4"),
    ];
    machine.write("new/lib64/libnvrtc.so", "not a library");
    assert_eq!(versions(&find(&locations, "13.0").unwrap()), expected);
}

#[test]
fn cublas_may_come_from_elsewhere_and_be_of_a_newer_minor_version() {
    let machine = Machine::new();
    let wheels = machine.wheels("site", "12.4");
    fs::remove_dir_all(machine.path("site/nvidia/cublas")).unwrap();
    machine.library("other/libcublas.so", "12.9");
    let locations = [wheels, Location::library_folder(&machine.path("other"))];
    let error = find(&locations[..1], "12.4").unwrap_err();
    assert_eq!(
        error.problems,
        [(Component::Cublas, "cuBLAS was not found".to_owned())]
    );
    let toolkit = find(&locations, "12.4").unwrap();
    assert_eq!(versions(&toolkit), ["12.4", "12.4", "12.9"].map(version));
    toolkit.check_cublas().unwrap();
}

#[test]
fn conda_keeps_its_headers_under_targets() {
    let machine = Machine::new();
    machine.library("env/lib/libnvrtc.so.12", "12.6");
    machine.library("env/lib/libcublas.so.12", "12.6");
    let target = format!("env/targets/{}-linux", std::env::consts::ARCH);
    machine.headers(&format!("{target}/include"), "12.6");
    let toolkit = find(&[Location::prefix(&machine.path("env"))], "12.8").unwrap();
    assert_eq!(versions(&toolkit), [version("12.6"); 3]);
}

#[test]
fn the_links_hold_the_whole_set_and_are_found_as_the_same_set() {
    let machine = Machine::new();
    let wheels = machine.wheels("site", "12.4");
    let toolkit = find(std::slice::from_ref(&wheels), "12.4").unwrap();
    let root = toolkit.link_into(&machine.path("cache")).unwrap();
    // A cleaner of temporary files may take single links away.
    fs::remove_file(root.join("lib/libnvrtc.so")).unwrap();
    assert_eq!(toolkit.link_into(&machine.path("cache")).unwrap(), root);
    for file in [
        "include/cuda_bf16.h",
        "lib/libnvrtc.so",
        "lib/libnvrtc-builtins.so.12.4",
        "lib/libcublas.so",
        "lib/libcublasLt.so.12",
    ] {
        assert!(root.join(file).is_file(), "{file}");
    }
    let again = find(&[Location::prefix(&root), wheels], "12.4").unwrap();
    assert_eq!(again, toolkit);
}

#[test]
fn the_pip_line_fits_the_driver_and_the_gpu() {
    for (driver, gpu, expected) in [
        ("12.2", "8.9", "'nvidia-cuda-nvrtc-cu12==12.2.*'"),
        ("12.7", "8.9", "'nvidia-cublas-cu12==12.6.*'"),
        ("13.2", "8.9", "'nvidia-cuda-runtime==13.0.*'"),
        ("13.0", "7.0", "'nvidia-cuda-nvrtc-cu12==12.9.*'"),
        ("13.4", "13.0", "'nvidia-cuda-nvrtc==13.4.*'"),
        ("12.4", "12.0", "update the driver"),
    ] {
        let hint = pip::hint(version(driver), Some(version(gpu)), false);
        assert!(hint.contains(expected), "{driver}, {gpu}: {hint}");
    }
}

#[test]
fn a_cache_folder_that_others_can_write_to_is_refused() {
    let machine = Machine::new();
    let folder = machine.path("cache");
    assert!(cache::create_private(&folder));
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    assert!(!cache::create_private(&folder));
}
