//! What rate limits admit, and which buckets they use.

use xdpd_abi::outcomes::Outcome::{DropLimit, Pass};
use xdpd_lab::frame::Packet;

use crate::cases::Entry::{Ban, Bucket};
use crate::cases::arrives;
use crate::rig::Rig;

#[also_on(arm64)]
#[test]
fn a_rule_has_one_bucket_or_one_for_each_source() {
    let rig = Rig::new(
        "rules = [
            { name = 'total', dport = 1, limit = { rate = '1/h', burst = 2 }, action = 'pass' },
            { name = 'each', dport = 2, limit = { rate = '1/h', burst = 1, per = 'src' }, action = 'pass' },
            { name = 'ban', dport = 3, limit = { rate = '1/h', burst = 1, per = 'src', ban = '1m' }, action = 'pass' },
        ]
        interfaces.eth0 = {}",
    );
    let frame = |source, dport| Packet { dport, ..Packet::default() }.from(source).bytes();
    rig.check([
        arrives("the first of all", frame("192.0.2.1", 1), Pass).matching("total").adding(Bucket),
        arrives("another source shares it", frame("192.0.2.2", 1), Pass).matching("total"),
        arrives("the burst is used up", frame("192.0.2.3", 1), DropLimit).over_limit_of("total"),
        arrives("a source's first", frame("192.0.2.1", 2), Pass).matching("each").adding(Bucket),
        arrives("its second", frame("192.0.2.1", 2), DropLimit).over_limit_of("each"),
        arrives("another source", frame("192.0.2.2", 2), Pass).matching("each").adding(Bucket),
        arrives("an IPv6 source", frame("2001:db8::2", 2), Pass).matching("each").adding(Bucket),
        arrives("the same /64", frame("2001:db8::3", 2), DropLimit).over_limit_of("each"),
        arrives("under the limit", frame("192.0.2.1", 3), Pass).matching("ban").adding(Bucket),
        arrives("over it", frame("192.0.2.1", 3), DropLimit).over_limit_of("ban").adding(Ban),
    ]);
}
