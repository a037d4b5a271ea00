//! The certificates of the API's server and clients.

use xdpd_lab::Lab;
pub use xdpd_lab::certificates::{authority, issue};

pub const SERVER: &str = "127.0.0.1:9738";

/// Makes the authority `ca`, and certificates for the server and for `reader`, `banner` and
/// `admin`. Returns the config's `[api]` for them.
pub fn set_up(lab: &Lab) -> String {
    authority(lab, "ca");
    for name in ["server", "reader", "banner", "admin"] {
        issue(lab, "ca", name, &format!("/CN={name}"));
    }
    format!(
        r#"
        [api]
        listen = "{SERVER}"
        cert = "server.pem"
        key = "server.key"
        client_ca = "ca.pem"
        clients = [
            {{ subject = "reader", role = "read" }},
            {{ subject = "banner", role = "sets", sets = ["block"] }},
            {{ subject = "admin", role = "admin" }},
        ]"#
    )
}
