//! The baselines against their reference vectors, and what must hold for every method.

mod any_model;
mod every_method;
mod support;

mod dicmor;
mod imder;
mod lnln;
mod misa;
mod mmin;
mod momke;
mod mplmm;
mod mult;
mod recovery;
mod tfr_net;
