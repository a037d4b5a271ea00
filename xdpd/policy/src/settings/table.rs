//! Turns a table of settings into a struct, for interfaces, pools, forwards and the guard.
//!
//! A table names its struct and its message in the API. A row then looks like this:
//!
//! ```text
//! /// Frames that may wait for each CPU       the help of its flag
//! queue_size (u32, "N", queue_size() = 2048)  key (type, the flag's placeholder, getter = default)
//! ```
//!
//! The config key, the stored JSON, the export, the API's conversions and xdpctl's flag all follow
//! from the row. The build fails until the message in the .proto file has a field of that name.
//!
//! Listings show what the getter returns. Leave out `= default` to write the getter by hand, or the
//! whole getter if there is no default. A `file_only` block is for a key that the API does not have.

/// Settings whose fields may come from several layers, with the top layer taking precedence.
pub trait Overlay: Clone + Default + PartialEq {
    /// Returns these settings, with each missing field taken from `base`.
    fn over(&self, base: &Self) -> Self;
    /// Returns the keys of the fields that are set.
    fn given(&self) -> Vec<&'static str>;
}

macro_rules! define_settings {
    ($name:ident, $message:ident; $(
        $(#[$doc:meta])+
        $key:ident ($type:ty, $placeholder:literal $(, $getter:ident() $(= $default:expr)?)?)
        $(file_only { $($file_only:tt)+ })*
    )+) => {
        define_settings!(@struct $name $($(#[$doc])+ $key ($type) $($($file_only)+)*)+);

        impl $name {
            $($($(pub fn $getter(&self) -> $type {
                self.$key.clone().unwrap_or($default)
            })?)?)+

            /// Returns the settings with their defaults filled in, as listings show them.
            pub fn with_defaults(&self) -> Self {
                let mut all = self.clone();
                $($(all.$key = self.$getter().to_owned().into();)?)+
                all
            }
        }
    };
    (@struct $name:ident $($(#[$doc:meta])+ $key:ident ($type:ty))+) => {
        /// Every field is optional, so that one layer can override another.
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {$(
            $(#[$doc])+
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $key: Option<$type>,
        )+}

        impl $crate::Overlay for $name {
            fn over(&self, base: &Self) -> Self {
                Self { $($key: self.$key.as_ref().or(base.$key.as_ref()).cloned()),+ }
            }

            fn given(&self) -> Vec<&'static str> {
                let keys = [$(self.$key.as_ref().map(|_| stringify!($key))),+];
                keys.into_iter().flatten().collect()
            }
        }
    };
}

pub(crate) use define_settings;
