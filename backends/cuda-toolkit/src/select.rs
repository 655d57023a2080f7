//! Chooses the newest NVRTC that fits, with headers that it compiles and a cuBLAS.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::locations::{self, Location, entries};
use crate::{Component, Error, Headers, Library, MIN_BF16_CAPABILITY, MIN_CUDA, Version, ffi, pip};

/// A set of CUDA libraries and headers that work together on one driver and GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Toolkit {
    pub nvrtc: Library,
    pub cublas: Library,
    pub headers: Headers,
}

impl Toolkit {
    /// The newest set for a driver that runs CUDA `driver`, and for a GPU of this compute
    /// capability if that is known. The error's hint is the `pip install` line that would fit.
    pub fn find(driver: Version, capability: Option<Version>) -> Result<Self, Error> {
        Self::find_in(&locations::all(), driver, capability)
    }

    /// Selects from `locations` a toolkit that suits the driver and the GPU's compute capability.
    pub(crate) fn find_in(
        locations: &[Location],
        driver: Version,
        capability: Option<Version>,
    ) -> Result<Self, Error> {
        let mut search = Search {
            locations,
            driver,
            capability,
            problems: Vec::new(),
        };
        let compiler = search.compiler();
        let cublas = search.cublas(compiler.as_ref().map(|(nvrtc, _)| nvrtc));
        match (compiler, cublas) {
            (Some((nvrtc, headers)), Some(cublas)) => Ok(Self {
                nvrtc: nvrtc.item,
                cublas,
                headers,
            }),
            _ => Err(Error {
                problems: search.problems,
                hint: pip::hint(
                    driver,
                    capability,
                    locations.iter().any(Location::has_wheels),
                ),
            }),
        }
    }

    /// Loads cuBLAS, which [`Self::find`] avoids because of its size.
    pub fn check_cublas(&self) -> Result<(), Error> {
        ffi::load(&self.cublas).map_err(|cause| {
            let message = format!("cannot load cuBLAS {}: {cause}", self.cublas);
            Error::new(Component::Cublas, message, "reinstall cuBLAS")
        })
    }
}

/// A component, and the position of the location that has it.
struct Found<T> {
    location: usize,
    item: T,
}

/// A search of `locations` for CUDA libraries that fit the driver and the GPU.
struct Search<'a> {
    locations: &'a [Location],
    driver: Version,
    capability: Option<Version>,
    /// Why candidates were rejected, for those components of which none was accepted.
    problems: Vec<(Component, String)>,
}

impl Search<'_> {
    /// The newest NVRTC that fits, with its headers.
    fn compiler(&mut self) -> Option<(Found<Library>, Headers)> {
        let mut candidates = self.libraries(Component::Nvrtc, "libnvrtc.so", Library::nvrtc);
        candidates.sort_by_key(|nvrtc| Reverse(nvrtc.item.version));
        let all_headers = self.all_headers();
        for nvrtc in candidates {
            // CubeCL loads PTX, and a driver reads no PTX from a release newer than its own.
            if self.fits(Component::Nvrtc, &nvrtc.item, self.driver)
                && let Some(headers) = self.headers_for(&nvrtc, &all_headers)
            {
                self.problems.clear();
                return Some((nvrtc, headers));
            }
        }
        None
    }

    /// Headers of NVRTC's major version that it compiles, preferably of its own release.
    fn headers_for(&mut self, nvrtc: &Found<Library>, all: &[Found<Headers>]) -> Option<Headers> {
        let version = nvrtc.item.version;
        let mut candidates: Vec<_> = all.iter().collect();
        candidates.sort_by_key(|headers| {
            (
                headers.item.version != version,
                headers.location != nvrtc.location,
                headers.item.version > version,
                Reverse(headers.item.version),
            )
        });
        let capability = self.capability.unwrap_or(MIN_BF16_CAPABILITY);
        let mut tried = HashSet::new();
        for Found { item: headers, .. } in candidates {
            if !tried.insert(&headers.folder) {
                continue;
            }
            let problem = if headers.version.major != version.major {
                format!("the headers are of CUDA {headers}, and NVRTC is {version}")
            } else {
                match ffi::compile_headers(&nvrtc.item, &headers.folder, capability) {
                    Ok(()) => return Some(headers.clone()),
                    Err(cause) => format!(
                        "NVRTC {}, cannot compile the headers of CUDA {headers}: {cause}",
                        nvrtc.item
                    ),
                }
            };
            self.problems.push((Component::Headers, problem));
        }
        None
    }

    /// The CUDA headers of every location. Records a problem if there are none.
    fn all_headers(&mut self) -> Vec<Found<Headers>> {
        let mut found = Vec::new();
        for (
            location,
            Location {
                include_folders, ..
            },
        ) in self.locations.iter().enumerate()
        {
            let headers = include_folders.iter().filter_map(|f| Headers::read(f));
            found.extend(headers.map(|item| Found { location, item }));
        }
        if found.is_empty() {
            let message = "the CUDA headers were not found".to_owned();
            self.problems.push((Component::Headers, message));
        }
        found
    }

    /// A cuBLAS that fits, preferably from NVRTC's location and of its major version.
    fn cublas(&mut self, nvrtc: Option<&Found<Library>>) -> Option<Library> {
        let earlier_problems = self.problems.len();
        let mut candidates = self.libraries(Component::Cublas, "libcublas.so", Library::cublas);
        candidates.sort_by_key(|cublas| {
            let version = cublas.item.version;
            (
                nvrtc.map(|nvrtc| nvrtc.location != cublas.location),
                nvrtc.map(|nvrtc| nvrtc.item.version.major != version.major),
                Reverse(version),
            )
        });
        // cuBLAS holds machine code, which runs on every driver of its major version.
        let newest = Version::new(self.driver.major, i32::MAX);
        let mut libraries = candidates.into_iter().map(|cublas| cublas.item);
        let chosen = libraries.find(|cublas| self.fits(Component::Cublas, cublas, newest))?;
        self.problems.truncate(earlier_problems);
        Some(chosen)
    }

    /// Every copy of a library, in the order of the locations.
    fn libraries(
        &mut self,
        component: Component,
        name: &str,
        read: fn(&Path) -> Result<Library, String>,
    ) -> Vec<Found<Library>> {
        let mut found = Vec::new();
        let mut seen = HashSet::new();
        for (
            location,
            Location {
                library_folders, ..
            },
        ) in self.locations.iter().enumerate()
        {
            for path in library_folders.iter().flat_map(|f| entries(f, name)) {
                if !path.canonicalize().is_ok_and(|file| seen.insert(file)) {
                    continue;
                }
                match read(&path) {
                    Ok(item) => found.push(Found { location, item }),
                    Err(cause) => {
                        let message = format!("cannot load {}: {cause}", path.display());
                        self.problems.push((component, message));
                    }
                }
            }
        }
        if seen.is_empty() {
            let message = format!("{} was not found", component.name());
            self.problems.push((component, message));
        }
        found
    }

    /// Whether a library is no newer than `newest` and supports the GPU. Records the reason if not.
    fn fits(&mut self, component: Component, library: &Library, newest: Version) -> bool {
        let version = library.version;
        let reason = if version < MIN_CUDA {
            format!("is older than {MIN_CUDA}")
        } else if version > newest {
            let driver = self.driver;
            format!("is too new for the driver, which is for CUDA {driver}")
        } else if let Some(capability) = self.capability.filter(|&gpu| !version.supports(gpu)) {
            format!("does not support {}", capability.sm())
        } else {
            return true;
        };
        let name = component.name();
        let file = library.file.display();
        let message = format!("{name} {version} {reason} ({file})");
        self.problems.push((component, message));
        false
    }
}
