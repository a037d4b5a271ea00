//! Keeps a field from a daemon that would ignore it, and so do something else than was meant.

use tonic::Code;
use xdpd_abi::fields::Field;
use xdpd_proto::v1::{GetStatusRequest, Rule};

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

pub async fn check_rule(client: &mut Client, rule: Option<&Rule>) -> Result {
    let Some(rule) = rule else { return Ok(()) };
    check(client, |field| !rule.texts(field).is_empty(), rule.options()).await
}

pub async fn check_options(
    client: &mut Client,
    options: impl IntoIterator<Item = &'static str>,
) -> Result {
    check(client, |_| false, options).await
}

pub async fn check(
    client: &mut Client,
    is_used: impl Fn(Field) -> bool,
    options: impl IntoIterator<Item = &'static str>,
) -> Result {
    let is_in_doubt = |field: &Field| is_used(*field) && !FIRST_FIELDS.contains(field);
    let fields = Field::ALL.into_iter().filter(is_in_doubt).map(|it| ("match on", it.key()));
    let needs: Vec<_> = fields.chain(options.into_iter().map(|it| ("know", it))).collect();
    if needs.is_empty() {
        return Ok(());
    }
    let status = client.get_status(GetStatusRequest {}).await?.into_inner();
    let known = [status.match_fields, status.options].concat();
    if let Some((verb, key)) = needs.iter().find(|(_, key)| !known.iter().any(|it| it == key)) {
        let cause = format!("this xdpd is too old to {verb} {key}; upgrade and restart it");
        return Err(Failure::Refused(Code::Unimplemented, cause));
    }
    Ok(())
}
