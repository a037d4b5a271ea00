//! Certificates as an operator makes them, in the lab's folder.

use xdpd_lab::{Lab, run};

pub const SERVER: &str = "127.0.0.1:9738";

/// Writes `NAME.pem` and `NAME.key`.
fn create(lab: &Lab, name: &str, options: &str) {
    let path = lab.dir().join(name);
    run(&format!(
        "openssl req -x509 -config /dev/null -days 1 -noenc \
         -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout {0}.key -out {0}.pem {options}",
        path.display()
    ));
}

pub fn authority(lab: &Lab, name: &str) {
    create(lab, name, &format!("-subj /CN={name} -addext basicConstraints=critical,CA:TRUE"));
}

pub fn issue(lab: &Lab, authority: &str, name: &str, subject: &str) {
    let signer = format!("-CA {0}.pem -CAkey {0}.key", lab.dir().join(authority).display());
    create(lab, name, &format!("-subj {subject} {signer} -addext subjectAltName=IP:127.0.0.1"));
}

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
