//! Conversions between a recipe's values and the Rust types that parameters are declared with.

use std::marker::PhantomData;
use std::sync::Arc;

use sweeps::{Params, Value};

use super::Parameter;
use super::choices::Missing;
use crate::baselines::{self, Baseline};
use crate::corpus::LabelRange;

/// Typed access to one run's parameters. `parameters!` adds a method for each parameter, which
/// returns `None` if the run does not have that parameter.
#[derive(Clone, Copy)]
pub struct RunParams<'a>(pub &'a Params);

impl<'a> RunParams<'a> {
    /// The value of `method`. Unlike [`Self::method`], this covers the baselines.
    pub fn method_name(self) -> Option<&'a str> {
        self.0.get("method")?.as_str()
    }

    /// The run's method, if that is a baseline.
    pub fn baseline(self) -> Option<&'static Baseline> {
        baselines::find(self.method_name()?)
    }

    /// Whether modalities are hidden for the whole training, and not anew in each epoch.
    pub fn has_permanent_missingness(self) -> bool {
        self.missing()
            .is_some_and(|missing| missing != Missing::Dynamic)
    }
}

/// Builds a [`Parameter`] whose default must have the declared type `T`.
pub(super) struct Declaration<T> {
    pub parameter: Parameter,
    rust_type: PhantomData<T>,
}

impl<T: FromValue + 'static> Declaration<T> {
    pub fn new(parameter: Parameter) -> Self {
        Self {
            parameter,
            rust_type: PhantomData,
        }
    }

    /// Sets a default that is the same for every run.
    pub fn default(mut self, default: T::Output<'static>) -> Self
    where
        T::Output<'static>: IntoValue,
    {
        let value = default.into_value();
        self.parameter.default = Box::new(move |_| Some(value.clone()));
        self
    }

    /// Sets a default that depends on parameters which are declared earlier. `None` is no default.
    pub fn default_with(mut self, default: fn(RunParams) -> Option<T::Output<'static>>) -> Self
    where
        T::Output<'static>: IntoValue,
    {
        self.parameter.default = Box::new(move |run| default(run).map(IntoValue::into_value));
        self
    }

    /// Makes the parameter apply to a user's scored program too.
    pub fn shared(mut self) -> Self {
        self.parameter.shared = true;
        self
    }

    /// Sets the parameter's key in the authors' `config.json`.
    pub fn authors_name(mut self, name: &'static str) -> Self {
        self.parameter.authors_name = Some(name);
        self
    }
}

/// A type that a parameter can be declared with.
pub trait FromValue {
    /// What reading the parameter gives: `&str` for `String`, `T` for `Option<T>`, else `Self`.
    type Output<'a>;

    fn from_value(value: &Value) -> Option<Self::Output<'_>>;
}

/// A type that a default can have.
pub trait IntoValue {
    /// Converts to the canonical form, which job ids are computed from.
    fn into_value(self) -> Value;
}

macro_rules! impl_for_numbers {
    ($($type:ty),*) => {$(
        impl FromValue for $type {
            type Output<'a> = Self;

            fn from_value(value: &Value) -> Option<Self> {
                Some(value.as_f64()? as Self)
            }
        }

        impl IntoValue for $type {
            fn into_value(self) -> Value {
                Value::from(self as f64)
            }
        }
    )*};
}

impl_for_numbers!(u32, u64, usize, f64);

impl FromValue for bool {
    type Output<'a> = Self;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        }
    }
}

impl IntoValue for bool {
    fn into_value(self) -> Value {
        Value::Bool(self)
    }
}

impl FromValue for String {
    type Output<'a> = &'a str;

    fn from_value(value: &Value) -> Option<&str> {
        value.as_str()
    }
}

impl IntoValue for &str {
    fn into_value(self) -> Value {
        self.into()
    }
}

impl<T: FromValue> FromValue for Option<T> {
    type Output<'a> = T::Output<'a>;

    fn from_value(value: &Value) -> Option<T::Output<'_>> {
        T::from_value(value)
    }
}

impl FromValue for LabelRange {
    type Output<'a> = Self;

    fn from_value(value: &Value) -> Option<Self> {
        let [lo, hi] = value.items() else { return None };
        Some(Self {
            lo: lo.as_f64()?,
            hi: hi.as_f64()?,
        })
    }
}

/// The value of `mrbench_h`: where MR-Bench-H's items are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BenchmarkFile {
    /// `false`: the run does not predict the benchmark.
    Disabled,
    /// `true`: the file is at its usual place in the data folder.
    InDataFolder,
    Path(Arc<str>),
}

impl FromValue for BenchmarkFile {
    type Output<'a> = Self;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(false) => Some(Self::Disabled),
            Value::Bool(true) => Some(Self::InDataFolder),
            Value::Text(path) => Some(Self::Path(path.clone())),
            _ => None,
        }
    }
}
