//! The one table of what a rule can match. The config file, the API, the CLI, the compiler and the
//! programs all follow it.

/// Calls a macro with every row, in the order of a packet's headers. A row has the variant, the
/// config key, the field's [`Layer`] and [`Syntax`], and the placeholder and help of its CLI flag.
#[macro_export]
macro_rules! match_fields {
    ($apply:ident) => {
        $apply! {
            RxQueue rx_queue (Link, Number(65535), "N", "Receive queues")
            SrcMac src_mac (Link, Mac, "MAC", "Source MAC address")
            DstMac dst_mac (Link, Mac, "MAC", "Destination MAC address")
            Vlan vlan (Link, Number(4095), "ID", "The id of the outermost VLAN tag")
            EtherType ether_type (Link, EtherType, "TYPE", "The EtherType after any VLAN tags: a name like arp or llc, or a number like 0x88cc")
            Src src (Ip, Address, "ADDR", "Source address, prefix, first-last or @set")
            Dst dst (Ip, Address, "ADDR", "Destination address, prefix, first-last or @set")
            Proto proto (Ip, Protocol, "PROTO", "Protocol name or number")
            Dscp dscp (Ip, Number(63), "N", "Differentiated services code point: number or range")
            Length length (Ip, Number(65535), "N", "The IP packet's length: number or range")
            HopLimit hop_limit (Ip, Number(255), "N", "TTL or hop limit: number or range")
            Fragment fragment (Ip, Fragment, "KIND", "first, later, true (any fragment) or false (not fragmented)")
            Sport sport (Ports, Number(65535), "PORT", "Source port or range")
            Dport dport (Ports, Number(65535), "PORT", "Destination port or range")
            TcpFlags tcp_flags (Tcp, TcpFlags, "FLAGS", "Like 'syn,!ack'; repeat the flag for alternatives")
            TcpWindow tcp_window (Tcp, Number(65535), "N", "TCP's window, unscaled: number or range")
            IcmpType icmp_type (Icmp, IcmpType, "TYPE", "A name like echo-request; or a number or range, with --proto icmp or icmpv6")
            IcmpCode icmp_code (Icmp, Number(255), "N", "Number or range; needs --proto icmp or icmpv6")
            Payload payload (Data, Payload, "TESTS", "OFFSET:HEX[/MASK] after the TCP, UDP or ICMP header, like 0:ffffffff,4:54; repeat the flag for alternatives")
            State state (Ip, State, "STATE", "established, related, listening or none")
            Known known (Ip, Boolean, "BOOL", "true if the source has shown that it is real, or has been using this service; false for a stranger")
        }
    };
}

/// The header that a packet must have before a match field can apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Link,
    Ip,
    /// TCP, UDP or SCTP.
    Ports,
    Tcp,
    /// ICMP or ICMPv6.
    Icmp,
    /// The payload after a TCP, UDP or ICMP header, which may be empty.
    Data,
}

/// How the user writes a match field's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// A number or a range, with this maximum.
    Number(u32),
    Fragment,
    Protocol,
    EtherType,
    TcpFlags,
    Address,
    Mac,
    IcmpType,
    Payload,
    State,
    /// `false` is the number 0, and `true` is 1.
    Boolean,
}

impl Syntax {
    /// Whether commas join the parts of one value, as in `syn,!ack`, instead of listing values.
    pub const fn joins_with_commas(self) -> bool {
        matches!(self, Self::TcpFlags | Self::Payload)
    }
}

/// The kind of table that maps a match field's value to the rules that match the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// A table of 257 entries. The last is for [`NO_BYTE`].
    Byte,
    /// Two levels: the offsets of 257 pages with 256 entries each. The last is for [`NO_SHORT`].
    Short,
    /// An [`AddressTable`](crate::tables::AddressTable).
    Address,
    /// No table. The inspection stage tests the field once the rule's other fields have matched.
    Deferred,
}

/// The values of the match field `fragment`. An unfragmented packet has zero.
pub const FIRST_FRAGMENT: u32 = 1;
pub const LATER_FRAGMENT: u32 = 2;
/// Added to an ICMPv6 type, because ICMP and ICMPv6 number the same messages differently.
pub const ICMPV6_TYPES: u32 = 0x100;

/// The "absent" values: an 8-bit or a 16-bit match field has them if the packet lacks it.
pub const NO_BYTE: u32 = 0x100;
pub const NO_SHORT: u32 = 0x1_0000;

macro_rules! define {
    ($($variant:ident $key:ident ($layer:ident, $syntax:expr, $placeholder:literal, $help:literal))+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Field {
            $($variant),+
        }

        pub const FIELDS: usize = [$(Field::$variant),+].len();

        impl Field {
            pub const ALL: [Self; FIELDS] = [$(Self::$variant),+];

            /// Its name in the config file and the API.
            pub const fn key(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($key)),+
                }
            }

            #[inline(always)]
            pub const fn layer(self) -> Layer {
                match self {
                    $(Self::$variant => Layer::$layer),+
                }
            }

            #[inline(always)]
            pub const fn syntax(self) -> Syntax {
                use Syntax::*;
                match self {
                    $(Self::$variant => $syntax),+
                }
            }

            /// The placeholder and the help of its command-line flag.
            pub const fn usage(self) -> (&'static str, &'static str) {
                match self {
                    $(Self::$variant => ($placeholder, $help)),+
                }
            }
        }
    };
}

match_fields!(define);

impl Field {
    #[inline(always)]
    pub const fn lookup(self) -> Lookup {
        match self.syntax() {
            Syntax::Number(..=255) | Syntax::Fragment | Syntax::Protocol | Syntax::TcpFlags => {
                Lookup::Byte
            }
            Syntax::Number(_) | Syntax::EtherType | Syntax::IcmpType => Lookup::Short,
            Syntax::Address | Syntax::Mac => Lookup::Address,
            Syntax::Payload | Syntax::State | Syntax::Boolean => Lookup::Deferred,
        }
    }

    /// Whether the field is part of the 5-tuple.
    #[inline(always)]
    pub const fn is_common(self) -> bool {
        matches!(self, Self::Src | Self::Dst | Self::Proto | Self::Sport | Self::Dport)
    }

    #[inline(always)]
    pub const fn is_deferred(self) -> bool {
        matches!(self.lookup(), Lookup::Deferred)
    }

    /// Whether the field's lookup is behind the feature flag `rare_fields`.
    #[inline(always)]
    pub const fn is_rare(self) -> bool {
        !self.is_common() && !self.is_deferred()
    }

    /// For a field that may name sets: 0 for the source, and 1 for the destination.
    #[inline(always)]
    pub const fn side(self) -> Option<usize> {
        match self {
            Self::Src => Some(0),
            Self::Dst => Some(1),
            _ => None,
        }
    }
}
