//! The macros that declare parameters and their choices.

/// Declares a group of parameters. Each is written
///
/// ```text
/// name: RustType = ParamType, Stage, ReadBy, option, option(argument);
/// ```
///
/// where the options are the methods of [`Declaration`](super::typed::Declaration). Each parameter
/// gets a method of the same name on [`RunParams`](super::RunParams).
///
/// `fn list { … }` defines a function that returns the group. If a `pub struct` follows the
/// function's name, the parameters are also its fields, along with any plain fields after `and`.
macro_rules! parameters {
    (fn $list:ident {$(
        $(#[doc = $doc:literal])*
        $name:ident: $type:ty = $param_type:expr, $stage:ident, $read_by:ident
        $(, $option:ident $(($argument:expr))?)*;
    )*}) => {
        fn $list() -> Vec<Parameter> {
            vec![$(
                Declaration::<$type>::new(
                    Parameter::new(stringify!($name), $param_type, Stage::$stage, ReadBy::$read_by)
                )$(.$option($($argument)?))*.parameter,
            )*]
        }

        #[allow(dead_code, reason = "planning does not read every parameter")]
        impl<'a> RunParams<'a> {$(
            $(#[doc = $doc])*
            pub fn $name(self) -> Option<<$type as FromValue>::Output<'a>> {
                <$type>::from_value(self.0.get(stringify!($name))?)
            }
        )*}
    };

    (fn $list:ident, $(#[$attribute:meta])* pub struct $struct:ident {$(
        $(#[doc = $doc:literal])*
        $(#[serde($serde:meta)])?
        $name:ident: $type:ty = $param_type:expr, $stage:ident, $read_by:ident
        $(, $option:ident $(($argument:expr))?)*;
    )*} $(and { $($plain_fields:tt)* })?) => {
        $(#[$attribute])*
        pub struct $struct {
            $($(#[doc = $doc])* $(#[serde($serde)])? pub $name: $type,)*
            $($($plain_fields)*)?
        }

        parameters! {
            fn $list {$(
                $(#[doc = $doc])*
                $name: $type = $param_type, $stage, $read_by $(, $option $(($argument))?)*;
            )*}
        }
    };
}

/// Declares the enum of a parameter's choices. Each variant is written `Variant = "name"`.
macro_rules! choices {
    ($($(#[$attribute:meta])* pub enum $enum:ident {
        $($(#[$variant_attribute:meta])* $variant:ident = $name:literal,)*
    })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        pub enum $enum {
            $($(#[$variant_attribute])* #[serde(rename = $name)] $variant,)*
        }

        impl $enum {
            /// The name of each variant in recipes and stored files.
            pub const NAMES: &[&str] = &[$($name),*];

            /// This variant's name in recipes and stored files.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl FromValue for $enum {
            type Output<'a> = Self;

            fn from_value(value: &Value) -> Option<Self> {
                match value.as_str()? {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl IntoValue for $enum {
            fn into_value(self) -> Value {
                self.name().into()
            }
        }
    )*};
}
