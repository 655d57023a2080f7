//! The baselines against their reference vectors, and what must hold for every method.

mod support;

mod lnln;
mod misa;
mod mmin;
mod momke;
mod mult;
