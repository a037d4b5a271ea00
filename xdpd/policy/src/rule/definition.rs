//! A rule, and the one table of its options.

use xdpd_abi::fields::{Field, Layer};

use super::criteria::Criterion;
use crate::error::{Error, Result, error};
use crate::text::AnyOf;
use crate::{
    Action, AddressMatch, DeviceName, Holder, Limit, Match, MatchValue, Name, Over, Proto, Time,
};

const MAX_COMMENT_BYTES: usize = 1024;
const SYN: u32 = 0x02;

/// Calls the macro `$apply` with `$arguments`, followed by one row for each rule option.
///
/// A row is the help of the option's flag, and `key (type, the flag's placeholder)`. The type is
/// `bool` or an `Option`, the same as in the API. The config key, the stored JSON, the export, the
/// API's conversions, xdpctl's flag and the listing all follow from the row. The build fails until
/// `Rule` in policy.proto has a field of that name, and each `RuleOptions { .. }` pattern names it.
#[macro_export]
macro_rules! rule_options {
    ($apply:ident $($arguments:tt)*) => {
        $apply! {
            $($arguments)*
            /// The skb mark to set, in decimal or as 0x..; needs pass, or native mode and cpu:
            mark (Option<u32>, "N")
            /// Answer SYNs from XDP while their listener's queue is full, or challenge them for a
            /// server on another host
            syncookies (bool, "BOOL")
            /// Log matching packets, at most 10 a second
            log (bool, "BOOL")
            /// With cpu:, let the rule's packets use the pool's reserve
            priority (bool, "BOOL")
            /// Let one matching packet in 256 skip the rule, to see what would become of it
            trickle (bool, "BOOL")
            /// Free text, shown in listings
            comment (Option<String>, "TEXT")
        }
    };
}

macro_rules! define_rule {
    ($($(#[$doc:meta])+ $key:ident ($type:ty, $placeholder:literal))+) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Rule {
            pub name: Name,
            /// Not serialised. The code that loads a layer sets it for that layer's rules.
            pub holder: Holder,
            pub interfaces: AnyOf<DeviceName>,
            /// Every match must hold. They are in [`Field::ALL`] order, at most one per field.
            pub matches: Vec<Match>,
            pub limits: Vec<Limit>,
            pub action: Action,
            $($(#[$doc])+ pub $key: $type,)+
            pub expires_at: Option<Time>,
        }

        /// A rule's options alone. Code that must consider every option destructures this
        /// without `..`, so that it fails to build when one is added.
        pub struct RuleOptions<'a> {
            $(pub $key: &'a $type,)+
        }

        impl Rule {
            /// Makes a rule for every interface, without limits or options.
            pub fn new(name: Name, matches: Vec<Match>, action: Action) -> Self {
                Self {
                    name,
                    holder: Holder::operator().clone(),
                    interfaces: AnyOf::default(),
                    matches,
                    limits: Vec::new(),
                    action,
                    $($key: Default::default(),)+
                    expires_at: None,
                }
            }

            pub fn options(&self) -> RuleOptions<'_> {
                RuleOptions { $($key: &self.$key),+ }
            }
        }
    };
}

rule_options!(define_rule);

impl Rule {
    /// Refuses an option that cannot work with the rest of the rule.
    pub(super) fn check_options(&self) -> Result<()> {
        let RuleOptions { mark, syncookies, priority, comment, trickle, log: _ } = self.options();
        let reaches_stack = matches!(self.action, Action::Pass | Action::Cpu(_));
        let cause = "only a packet that reaches this host's stack has a mark; use pass or cpu:POOL";
        self.refuse_if(mark.is_some() && !reaches_stack, "mark", cause)?;
        let cause = "priority is for the reserve of a pool's queues; use the action cpu:POOL";
        self.refuse_if(*priority && !matches!(self.action, Action::Cpu(_)), "priority", cause)?;
        if *syncookies {
            let cause = "syncookies is for SYNs that reach a server; use pass, cpu:POOL, route, forward:NAME or continue";
            let may_reach_server =
                reaches_stack || self.action.forwards() || self.action == Action::Continue;
            self.refuse_if(!may_reach_server, "syncookies", cause)?;
            let may_be_syn = self.allows(&[Proto::TCP])
                && self.field_in(Layer::Icmp).is_none()
                && self.criterion(Field::TcpFlags).accepts(SYN);
            let cause = "syncookies needs a rule that matches TCP's SYN; see proto and tcp_flags";
            self.refuse_if(!may_be_syn, "syncookies", cause)?;
        }
        let cause =
            "trickle is for a rule that stops packets; use drop, reject, challenge or a limit";
        self.refuse_if(*trickle && !self.restricts(), "trickle", cause)?;
        let is_long = comment.as_ref().is_some_and(|text| text.len() > MAX_COMMENT_BYTES);
        let cause = format_args!("a comment has at most {MAX_COMMENT_BYTES} bytes; shorten it");
        self.refuse_if(is_long, "comment", cause)
    }

    /// Whether the rule's packets go on to the inspection stage.
    pub fn is_inspected(&self) -> bool {
        let RuleOptions { syncookies, log, trickle: _, mark: _, priority: _, comment: _ } =
            self.options();
        matches!(self.action, Action::Reject | Action::Continue | Action::Challenge)
            || self.limits.iter().any(|limit| limit.over() != Over::Drop)
            || *syncookies
            || *log
            || self.bans()
            || self.is_tested()
    }

    #[inline]
    pub fn on(&self, field: Field) -> Option<&Match> {
        self.matches.iter().find(|condition| condition.field() == field)
    }

    #[inline]
    pub fn has(&self, field: Field) -> bool {
        self.on(field).is_some()
    }

    /// Returns the rule's first match field that belongs to the given protocol layer.
    pub fn field_in(&self, layer: Layer) -> Option<Field> {
        self.matches.iter().map(Match::field).find(|field| field.layer() == layer)
    }

    #[inline]
    pub fn criterion(&self, field: Field) -> &Criterion {
        self.on(field).map_or(&Criterion::Anything, Match::criterion)
    }

    pub fn values(&self, field: Field) -> &[MatchValue] {
        self.on(field).map_or(&[], Match::values)
    }

    /// Returns the sets that the rule names, each with its match field (`src` or `dst`).
    pub fn sets(&self) -> impl Iterator<Item = (Field, &Name)> {
        self.matches
            .iter()
            .flat_map(|condition| condition.criterion().sets().map(|set| (condition.field(), set)))
    }

    /// Whether the rule marks packets and redirects them to a CPU. Generic mode loses that mark.
    pub fn needs_native_mode(&self) -> bool {
        self.mark.is_some() && self.action != Action::Pass
    }

    pub(crate) fn check_mark_in_generic_mode(&self, interface: &DeviceName) -> Result<()> {
        if !self.needs_native_mode() {
            return Ok(());
        }
        let cause = error!(
            Refused,
            "a mark does not survive {} in generic mode, which {interface} is in; \
             use the action pass, or keep the rule to native interfaces",
            self.action
        );
        Err(self.blame("mark", cause))
    }

    /// Whether the rule drops some of what it matches, by its action or by a limit.
    pub fn restricts(&self) -> bool {
        self.action.drops() || self.action == Action::Challenge || !self.limits.is_empty()
    }

    pub fn bans(&self) -> bool {
        self.limits.iter().any(|limit| limit.ban.is_some())
    }

    pub fn has_limit(&self, over: Over) -> bool {
        self.limits.iter().any(|limit| limit.over() == over)
    }

    pub fn challenges(&self) -> bool {
        self.action == Action::Challenge || self.has_limit(Over::Challenge)
    }

    /// Whether the rule needs the memory of sources.
    pub fn needs_sources(&self) -> bool {
        self.has(Field::Known) || self.challenges() || self.has_limit(Over::Shed) || self.trickle
    }

    pub fn has_exceptions(&self) -> bool {
        self.matches.iter().any(|condition| condition.criterion().exceptions().is_some())
    }

    /// Whether the inspection stage must test a match of this rule, because the tables cannot.
    pub fn is_tested(&self) -> bool {
        self.matches.iter().any(|condition| condition.field().is_deferred())
            || self.has_exceptions()
            || self.trickle
    }

    pub(crate) fn allows(&self, wanted: &[Proto]) -> bool {
        wanted.iter().any(|proto| self.criterion(Field::Proto).accepts(proto.0))
    }

    pub fn may_have_ports(&self) -> bool {
        self.allows(&[Proto::TCP, Proto::UDP, Proto::SCTP]) && self.field_in(Layer::Icmp).is_none()
    }

    /// Marks an error as being about one of this rule's keys.
    pub fn blame(&self, key: &str, error: Error) -> Error {
        error.at(&[key]).within("rule", &self.name)
    }

    pub(super) fn refuse_if(
        &self,
        is_wrong: bool,
        key: &str,
        cause: impl std::fmt::Display,
    ) -> Result<()> {
        if is_wrong { Err(self.blame(key, error!(Invalid, "{cause}"))) } else { Ok(()) }
    }

    /// Returns a warning for each prefix that was written with host bits.
    pub fn host_bit_warnings(&self) -> impl Iterator<Item = String> {
        let values = self.values(Field::Src).iter().chain(self.values(Field::Dst));
        values.filter_map(|value| match value.plain() {
            MatchValue::Address(AddressMatch::Block(block)) if block.cleared_host_bits() => {
                Some(format!("rule {}: host bits were cleared, which gives {block}", self.name))
            }
            _ => None,
        })
    }
}
