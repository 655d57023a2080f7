//! Names the library `libcublas.so`. Preloaded under that name, it takes the place of any real
//! cuBLAS on the library path, which could not work with the emulated driver.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcublas.so");
    println!("cargo::rerun-if-changed=build.rs");
}
