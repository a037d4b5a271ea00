//! Creates TLS certificates with openssl, in the lab's folder.

use crate::{Lab, run};

/// The addresses that certificates are valid for: loopback, and the lab's address on its first
/// three links.
const ADDRESSES: &str = "IP:127.0.0.1,IP:198.18.0.1,IP:198.18.1.1,IP:198.18.2.1";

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
    create(lab, name, &format!("-subj {subject} {signer} -addext subjectAltName={ADDRESSES}"));
}
