//! Who may use the API over TCP, and for what.

use std::net::SocketAddr;
use std::path::PathBuf;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::error::{Result, error, quoted};
use crate::text::keywords;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiConfig {
    pub listen: SocketAddr,
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    pub clients: Vec<Client>,
}

keywords!(Role, "a role": Read = "read", Sets = "sets", Admin = "admin");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    /// The certificate's common name, or its whole subject as in RFC 4514.
    pub subject: String,
    pub role: Role,
    /// The sets that this client may change, if its role is `sets`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sets: Vec<Name>,
}

impl ApiConfig {
    pub fn validate(&self) -> Result<()> {
        let refuse = |client: &Client, cause: &str| {
            let cause = error!(Invalid, "client {} {cause}", quoted(&client.subject));
            Err(cause.at(&["api", "clients"]))
        };
        if let Some(client) = self.clients.iter().duplicates_by(|client| &client.subject).next() {
            return refuse(client, "is listed twice; keep one");
        }
        self.clients.iter().try_for_each(|client| match (client.role, client.sets.is_empty()) {
            (Role::Sets, true) => refuse(client, "needs sets = [...], the sets that it may change"),
            (Role::Read | Role::Admin, false) => {
                refuse(client, "lists sets; give it role = \"sets\"")
            }
            _ => Ok(()),
        })
    }
}
