//! A flag for each match field, made from the table of fields.

use clap::builder::Str;
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, Error, FromArgMatches};
use xdpd_abi::fields::{Field, Syntax};
use xdpd_proto::v1::{PacketFields, Rule};

/// The id of the group that has all these flags.
pub const FIELD_GROUP: &str = "fields";

/// An API message, filled in from the match-field flags on the command line.
pub struct FieldFlags<M>(pub M);

pub trait Message: Default {
    const FIELDS: &[Field];
    /// Whether a flag may be repeated.
    const ACTION: ArgAction;

    fn help(field: Field) -> &'static str;
    fn set(&mut self, field: Field, texts: Vec<String>);
}

impl Message for Rule {
    const FIELDS: &[Field] = Self::FIELDS;
    const ACTION: ArgAction = ArgAction::Append;

    fn help(field: Field) -> &'static str {
        field.usage().1
    }

    fn set(&mut self, field: Field, texts: Vec<String>) {
        self.set_texts(field, texts);
    }
}

impl Message for PacketFields {
    const FIELDS: &[Field] = Self::FIELDS;
    const ACTION: ArgAction = ArgAction::Set;

    fn help(field: Field) -> &'static str {
        match field {
            Field::SrcMac => "Source MAC address",
            Field::DstMac => "Destination MAC address; the interface's own if left out",
            Field::Vlan => "Give the packet a VLAN tag with this id",
            Field::EtherType => {
                "The type after any VLAN tag: a name like arp, or a number like 0x88cc"
            }
            Field::Src => "Source address; if left out, an address reserved for documentation",
            Field::Dst => "Destination address; the interface's own if left out",
            Field::Proto => "Protocol name or number; udp unless other flags imply one",
            Field::Length => "The length of the IP packet",
            Field::HopLimit => "TTL or hop limit; 64 if left out",
            Field::Fragment => {
                "Make the packet a fragment: first or later; the flag alone means first"
            }
            Field::Sport => "Source port",
            Field::Dport => "Destination port",
            Field::TcpFlags => "The flags that are set, like syn,ack; syn if left out",
            Field::IcmpType => "A name or a number; an echo request if left out",
            Field::Payload => "Bytes after the TCP, UDP or ICMP header, like 0:ffffffff,4:54",
            Field::State => {
                "Assume established, related, listening or none; if left out, the flow's real state"
            }
            Field::Known => {
                "Assume that the source is known, or with false a stranger; if left out, what it is now"
            }
            Field::RxQueue | Field::Dscp | Field::TcpWindow | Field::IcmpCode => {
                "One number; 0 if left out"
            }
        }
    }

    fn set(&mut self, field: Field, texts: Vec<String>) {
        self.set_texts(field, texts);
    }
}

impl<M: Message> Args for FieldFlags<M> {
    fn augment_args(command: Command) -> Command {
        let flag = |&field: &Field| {
            let flag = Arg::new(field.key()).long(Str::from(field.key().replace('_', "-")));
            let flag = flag.value_name(field.usage().0).help(M::help(field)).action(M::ACTION);
            match field.syntax() {
                Syntax::Fragment => flag.num_args(0..=1).default_missing_value("true"),
                Syntax::Boolean => flag
                    .action(ArgAction::Set)
                    .value_parser(["true", "false"])
                    .num_args(0..=1)
                    .default_missing_value("true"),
                _ => flag,
            }
        };
        let group = ArgGroup::new(FIELD_GROUP).multiple(true);
        command
            .args(M::FIELDS.iter().map(flag))
            .group(group.args(M::FIELDS.iter().map(|field| field.key())))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<M: Message> FromArgMatches for FieldFlags<M> {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, Error> {
        let mut flags = Self(M::default());
        flags.update_from_arg_matches(given).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), Error> {
        for &field in M::FIELDS {
            if let Some(texts) = given.get_many::<String>(field.key()) {
                self.0.set(field, texts.cloned().collect());
            }
        }
        Ok(())
    }
}
