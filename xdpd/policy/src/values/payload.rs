//! The values of the match field `payload`.

use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use itertools::Itertools;
use xdpd_abi::inspection::MAX_PAYLOAD_BYTES;

use crate::error::quoted;

/// Byte patterns that must all match.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
#[display("{}", _0.iter().format(","))]
pub struct Payload(pub Vec<Pattern>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub offset: u16,
    pub bytes: Vec<u8>,
    /// As long as `bytes`.
    pub mask: Vec<u8>,
}

fn bytes(text: &str) -> Result<Vec<u8>, String> {
    let digits = text.trim().strip_prefix("0x").unwrap_or(text.trim());
    match hex::decode(digits) {
        Ok(bytes) if bytes.len() > MAX_PAYLOAD_BYTES => Err(format!(
            "a test has up to {MAX_PAYLOAD_BYTES} bytes, and this has {}; split it with a comma",
            bytes.len()
        )),
        Ok(bytes) if !bytes.is_empty() => Ok(bytes),
        _ => Err(format!("{} is not hex, with two digits for each byte", quoted(text))),
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with('!') {
            let advice = r#"give it a value of its own, as in ["0:ff", "!4:54"]"#;
            return Err(format!("! goes before a whole value, not before one test; {advice}"));
        }
        let Some((offset, rest)) = text.split_once(':') else {
            let forms = "write OFFSET:HEX or OFFSET:HEX/MASK, like 0:ffffffff";
            return Err(format!("{} is not a payload test; {forms}", quoted(text)));
        };
        let offset = (offset.trim().parse())
            .map_err(|_| format!("{} is not an offset from 0 to 65535", quoted(offset)))?;
        let (bytes, mask) = match rest.split_once('/') {
            Some((value, mask)) => (bytes(value)?, bytes(mask)?),
            None => bytes(rest).map(|bytes| (bytes.clone(), vec![0xFF; bytes.len()]))?,
        };
        if mask.len() != bytes.len() {
            return Err(format!("the mask in {} has to be as long as its bytes", quoted(text)));
        }
        Ok(Self { offset, bytes, mask })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.offset, hex::encode(&self.bytes))?;
        match self.mask.iter().all(|&byte| byte == 0xFF) {
            true => Ok(()),
            false => write!(f, "/{}", hex::encode(&self.mask)),
        }
    }
}

impl FromStr for Payload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(|part| part.trim().parse()).try_collect().map(Self)
    }
}
