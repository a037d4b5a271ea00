//! The `[fleet]` section: how to reach the etcd cluster that hosts share.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::text::AnyOf;
use crate::{Name, Url};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    pub endpoints: AnyOf<Url>,
    pub prefix: Option<String>,
    pub name: Option<Name>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Fleet {
    /// The prefix of the fleet's keys in etcd, without a trailing slash.
    pub fn prefix(&self) -> &str {
        self.prefix.as_deref().unwrap_or("/xdpd").trim_end_matches('/')
    }

    pub fn validate(&self) -> Result<()> {
        let refuse_if = |is_wrong: bool, key, cause: &str| match is_wrong {
            true => Err(error!(Invalid, "fleet: {cause}").at(&["fleet", key])),
            false => Ok(()),
        };
        let is_more = |url: &Url| url.to_string().trim_end_matches('/') != url.origin();
        let cause = "write each endpoint like https://etcd.example:2379";
        refuse_if(self.endpoints.iter().any(is_more), "endpoints", cause)?;
        let has_tls = self.ca.is_some() || self.cert.is_some();
        let cause = "with ca or cert, each endpoint has to begin with https";
        refuse_if(has_tls && !self.endpoints.iter().all(Url::is_https), "endpoints", cause)?;
        refuse_if(self.cert.is_some() != self.key.is_some(), "cert", "cert and key go together")?;
        let cause = "user and password_file go together";
        refuse_if(self.user.is_some() != self.password_file.is_some(), "user", cause)?;
        refuse_if(self.prefix().is_empty(), "prefix", "give a prefix like /xdpd")
    }
}
