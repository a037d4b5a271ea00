//! A flag for each setting and rule option, made from the tables in the policy crate.

use std::any::TypeId;

use clap::builder::{ValueParser, ValueParserFactory};
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, Error, FromArgMatches};
use xdpd_proto::{Texts, v1};

/// An API message, filled in from the flags that were given. Omitted settings keep their values.
pub struct TableFlags<M>(pub M);

/// An API message whose fields are the rows of a `*_settings!` or `rule_options!` table.
pub trait Table: Default {
    fn flags() -> Vec<Arg>;
    fn read_flags(&mut self, given: &ArgMatches);
    /// Returns each key with its values, which are empty if it is not set.
    fn rows(&self) -> Vec<(&'static str, Vec<String>)>;
}

/// The type of a field in a [`Table`] message. It decides how the field's flag is parsed.
trait FlagValue {
    fn configure(&self, flag: Arg) -> Arg;
    fn read(given: &ArgMatches, key: &str) -> Self;
}

impl FlagValue for Vec<String> {
    fn configure(&self, flag: Arg) -> Arg {
        flag.action(ArgAction::Append)
    }

    fn read(given: &ArgMatches, key: &str) -> Self {
        given.get_many(key).unwrap_or_default().cloned().collect()
    }
}

impl<T: ValueParserFactory + Clone + Send + Sync + 'static> FlagValue for Option<T>
where
    T::Parser: Into<ValueParser>,
{
    fn configure(&self, flag: Arg) -> Arg {
        let flag = flag.value_parser(T::value_parser().into());
        // `--block` alone means `--block true`.
        let is_bool = TypeId::of::<T>() == TypeId::of::<bool>();
        if is_bool { flag.num_args(0..=1).default_missing_value("true") } else { flag }
    }

    fn read(given: &ArgMatches, key: &str) -> Self {
        given.get_one(key).cloned()
    }
}

impl FlagValue for bool {
    fn configure(&self, flag: Arg) -> Arg {
        Some(*self).configure(flag)
    }

    fn read(given: &ArgMatches, key: &str) -> Self {
        Option::read(given, key).unwrap_or(false)
    }
}

macro_rules! impl_table {
    ($name:ident, $message:ident; $(
        $(#[doc = $help:literal])+
        $key:ident ($type:ty, $placeholder:literal $($getter:tt)*)
        $(file_only $skip:tt)*
    )+) => {
        impl Table for v1::$message {
            fn flags() -> Vec<Arg> {
                let empty: Self = Default::default();
                vec![$({
                    let flag = Arg::new(stringify!($key)).long(stringify!($key).replace('_', "-"));
                    let flag = flag.value_name($placeholder).help(concat!($($help),+).trim());
                    empty.$key.configure(flag)
                }),+]
            }

            fn read_flags(&mut self, given: &ArgMatches) {
                $(self.$key = FlagValue::read(given, stringify!($key));)+
            }

            fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
                vec![$((stringify!($key), self.$key.to_texts())),+]
            }
        }
    };
}

xdpd_policy::interface_settings!(impl_table);
xdpd_policy::pool_settings!(impl_table);
xdpd_policy::forward_settings!(impl_table);
xdpd_policy::guard_settings!(impl_table);
xdpd_policy::network_settings!(impl_table);
xdpd_policy::rule_options!(impl_table Rule, Rule;);

/// A group that requires at least one of a table's flags.
pub fn at_least_one<M: Table>() -> ArgGroup {
    let keys = M::default().rows().into_iter().map(|(key, _)| key);
    ArgGroup::new("settings").args(keys).required(true).multiple(true)
}

impl<M: Table> Args for TableFlags<M> {
    fn augment_args(command: Command) -> Command {
        command.args(M::flags())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<M: Table> FromArgMatches for TableFlags<M> {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, Error> {
        let mut flags = Self(M::default());
        flags.update_from_arg_matches(given).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), Error> {
        self.0.read_flags(given);
        Ok(())
    }
}
