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
    let is_in_doubt = |field: &Field| is_used(*field) && !FIRST_FIELDS.contains(field);
    let keys: Vec<_> = Field::ALL.into_iter().filter(is_in_doubt).map(Field::key).collect();
    if keys.is_empty() {
        return Ok(());
    }
    let known = client.get_status(GetStatusRequest {}).await?.into_inner().match_fields;
    if let Some(key) = keys.iter().find(|&key| !known.iter().any(|it| it == key)) {
        let cause = format!("this xdpd is too old to match on {key}; upgrade and restart it");
        return Err(Failure::Refused(Code::Unimplemented, cause));
    }
    Ok(())
}
