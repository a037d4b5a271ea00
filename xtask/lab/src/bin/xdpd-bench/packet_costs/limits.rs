//! Policies with rate limits.

use xdpd_lab::Program;
use xdpd_lab::frame::Packet;

use crate::harness::subject::Subject;

pub const USED_UP: &str = "{ rate = '1/h', burst = 1 }";
pub const PER_SOURCE: &str = "{ rate = '100000/s', per = 'src' }";

pub fn policy(limits: &[&str]) -> String {
    format!(
        "[[rules]]\nname = 'udp'\nproto = 'udp'\nlimit = [{}]\naction = 'pass'\n",
        limits.join(",")
    )
}

/// Sends the one packet that [`USED_UP`] admits, so that all later packets are over the limit.
pub fn use_up(subject: Subject) -> Subject {
    assert_eq!(subject.program.verdict(&Packet::default().bytes()), Program::PASS);
    subject
}
