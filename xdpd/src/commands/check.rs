//! `xdpd --check`: reads the config and its lists, and changes nothing.

use std::io::{Write, stderr};
use std::path::Path;

use xdpd_host::Prober;
use xdpd_policy::error::{Result, one_line};
use xdpd_policy::{Policy, Set};

use crate::config::{self, Source};
use crate::logging::say;
use crate::transport::secrets;
use crate::transport::tls::TlsSettings;

pub fn check(source: &Source) -> Result<()> {
    let config = source.load()?;
    let (file, sets) = (&config.layers.file, &config.layers.sets);
    let mut warnings = config.warnings.clone();
    warnings.extend(absences(&file.policy));
    warnings.extend(secrets::unreadable_secrets(&config.layers));
    if let Some(api) = &file.api {
        // Only warn if the private key is unreadable: whoever checks the config may not be root.
        match (TlsSettings::load(api), std::fs::File::open(&api.key)) {
            (Err(cause), Err(denied)) if denied.kind() == std::io::ErrorKind::PermissionDenied => {
                warnings.push(format!("not checked: {cause}"));
            }
            (loaded, _) => drop(loaded.map_err(|cause| config::locate(file, cause))?),
        }
    }
    warnings.iter().for_each(|line| drop(writeln!(stderr(), "warning: {}", one_line(line))));
    say(&format!(
        "{} is valid: interfaces {}, rules {}, set entries {}",
        source.path.display(),
        file.policy.interfaces.len(),
        file.policy.rules.len(),
        sets.values().map(Set::len).sum::<usize>(),
    ));
    Ok(())
}

/// Warns of devices that this host lacks. That is no error: the config may be for another machine.
fn absences(policy: &Policy) -> Vec<String> {
    let host = match Prober::default().host() {
        Ok(host) => host,
        Err(cause) => return vec![format!("the names of interfaces were not checked: {cause}")],
    };
    let interfaces = policy.interfaces.iter().filter_map(|(name, interface)| {
        let required = if interface.is_required() { " is required" } else { "" };
        Some(format!("interface {name}{required}: {}", host.absence(name, policy)?))
    });
    let forwards = policy.forwards.iter().flat_map(|(name, forward)| {
        let causes = forward.devices().iter().filter_map(|device| host.absence(device, policy));
        causes.map(move |cause| format!("forward {name}: {cause}"))
    });
    let twins = policy.interfaces.keys().find_map(|name| host.twin(name, policy));
    interfaces.chain(twins).chain(forwards).chain(host.absences_in_rules(policy)).collect()
}

/// Checks a config without opening the files that it names.
pub fn check_text(bytes: &[u8]) -> std::result::Result<(), String> {
    let text = xdpd_lists::decode_text(bytes)?;
    let source = Source::new(Path::new("xdpd.toml"), None);
    let config =
        source.parse(text.into(), &config::Sent::default()).map_err(|cause| cause.message)?;
    xdpd_policy::Comparison::of(&config.layers.file.policy).all_hidden().for_each(drop);
    Ok(())
}
