//! Keeps a match field from a daemon that would ignore it, and so match more than was meant.

use tonic::Code;
use xdpd_abi::fields::Field;
use xdpd_proto::v1::GetStatusRequest;

use crate::client::Client;
use crate::failure::{Failure, Result};

/// Every release has these, so they need no question.
const FIRST_FIELDS: [Field; 15] = {
    use Field::*;
    [
        Src, Dst, Proto, Sport, Dport, TcpFlags, IcmpType, Length, HopLimit, Fragment, Vlan,
        EtherType, SrcMac, DstMac, RxQueue,
    ]
};

pub async fn check_fields(client: &mut Client, is_used: impl Fn(Field) -> bool) -> Result {
    for field in Field::ALL.into_iter().filter(|it| is_used(*it) && !FIRST_FIELDS.contains(it)) {
        let (status, key) = (client.get_status(GetStatusRequest {}).await?, field.key());
        if !status.get_ref().match_fields.iter().any(|known| known == key) {
            let cause = format!("this xdpd is too old to match on {key}; upgrade and restart it");
            return Err(Failure::Refused(Code::Unimplemented, cause));
        }
    }
    Ok(())
}
