//! Notices when a config names an interface that is absent, or lets go of one that is filtered.

use crate::dataplane::View;
use crate::host::Host;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{DeviceName, Policy};

pub fn check_required(policy: &Policy, host: &Host) -> Result<()> {
    for (name, _) in policy.interfaces.iter().filter(|(_, it)| it.is_required()) {
        if let Some(cause) = host.absence(name, policy) {
            let cause = error!(Refused, "interface {name} is required, but {cause}");
            return Err(cause.at(&["interfaces", name, "required"]));
        }
    }
    Ok(())
}

/// The interfaces that are attached, and that the new policy has under none of their names.
pub fn lost<'a>(
    (old, new): (&'a Policy, &Policy),
    view: &View,
    host: &Host,
) -> Vec<&'a DeviceName> {
    let is_kept = |name: &DeviceName| new.interfaces.keys().any(|it| host.is_same_device(it, name));
    let present = old.interfaces.keys().filter(|name| host.device(name).is_some());
    present.filter(|name| view.attached.contains_key(*name) && !is_kept(name)).collect()
}

pub fn loss_warnings((old, new): (&Policy, &Policy), view: &View, host: &Host) -> Vec<String> {
    let is_suspect =
        |name: &&DeviceName| !old.interfaces.contains_key(*name) && host.device(name).is_none();
    let warning = |name: &DeviceName| {
        let suspects = new.interfaces.keys().filter(is_suspect);
        match suspects.min_by_key(|other| strsim::damerau_levenshtein(name, other)) {
            Some(typo) => format!(
                "{name} is no longer filtered: the config now names {typo}, which does not exist \
                 and looks like a typo. With `required = true`, a reload would refuse that"
            ),
            None => format!("{name} is no longer filtered"),
        }
    };
    lost((old, new), view, host).into_iter().map(warning).collect()
}
