//! Merges a config file's drop-ins into it.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use xdpd_policy::error::{Error, Result, error, one_line};
use xdpd_policy::{FileLayer, Overlay};

use super::files::Files;
use super::locate::{self, Which};
use super::schema::Document;

/// Lists each pattern's files by name. A pattern whose folder does not exist goes to `missing`.
pub fn paths(
    patterns: &[PathBuf],
    files: &dyn Files,
    missing: &mut Vec<PathBuf>,
) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for pattern in patterns {
        match files.expand(pattern) {
            Ok(found) => paths.extend(found),
            Err(cause) if cause.kind() == ErrorKind::NotFound => missing.push(pattern.clone()),
            Err(cause) => return Err(unreadable(pattern, &cause)),
        }
    }
    Ok(paths.into_iter().unique().collect())
}

pub fn unreadable(path: &Path, cause: &std::io::Error) -> Error {
    let shown = one_line(&path.display().to_string());
    error!(Invalid, "cannot include {shown}: {cause}").at(&["include"])
}

/// Merges `documents`, which are in the order of `file.parts()`. The rules keep that order.
pub fn merge(documents: Vec<Document>, file: &FileLayer) -> Result<Document> {
    let parts = file.parts().collect_vec();
    let mut first_part = HashMap::new();
    for (number, document) in documents.iter().enumerate() {
        for keys in definitions(document) {
            if let Some(other) = first_part.insert(keys.clone(), number) {
                return Err(defined_twice(&keys, parts[other], parts[number]));
            }
        }
    }
    let mut documents = documents.into_iter();
    let mut all = documents.next().unwrap_or_default();
    for more in documents {
        let Document {
            interfaces,
            sets,
            pools,
            forwards,
            rules,
            guard,
            api,
            sflow,
            fleet,
            version: _,
            include: _,
        } = more;
        all.interfaces.extend(interfaces);
        all.sets.extend(sets);
        all.pools.extend(pools);
        all.forwards.extend(forwards);
        all.rules.extend(rules);
        let mut networks = all.guard.networks.take().unwrap_or_default();
        networks.extend(guard.networks().clone());
        all.guard = guard.over(&all.guard).with_networks(networks);
        (all.api, all.sflow, all.fleet) =
            (all.api.or(api), all.sflow.or(sflow), all.fleet.or(fleet));
    }
    Ok(all)
}

/// Returns the TOML key path of each thing that a document defines.
fn definitions(document: &Document) -> Vec<Vec<&str>> {
    let mut paths: Vec<Vec<&str>> = Vec::new();
    paths.extend(document.interfaces.keys().map(|name| vec!["interfaces", &**name]));
    paths.extend(document.sets.keys().map(|name| vec!["sets", &**name]));
    paths.extend(document.pools.keys().map(|name| vec!["pools", &**name]));
    paths.extend(document.forwards.keys().map(|name| vec!["forwards", &**name]));
    paths.extend(document.guard.networks().keys().map(|name| vec!["guard", "networks", &**name]));
    paths.extend(document.rules.iter().map(|rule| vec!["rules", &*rule.name, "name"]));
    let sections = [
        ("guard", !document.guard.without_networks().is_unset()),
        ("api", document.api.is_some()),
        ("sflow", document.sflow.is_some()),
        ("fleet", document.fleet.is_some()),
    ];
    paths.extend(sections.into_iter().filter_map(|(key, is_there)| is_there.then_some(vec![key])));
    paths
}

fn defined_twice(keys: &[&str], first: (&Path, &str), (path, text): (&Path, &str)) -> Error {
    let cause = match keys {
        ["rules", name, ..] => format!("two rules are named {name}; rename one"),
        [.., kind, name] => format!("two {kind} are named {name}; keep one"),
        _ => format!("[{}] is there twice; keep one", keys.join(".")),
    };
    let other = locate::position(first, keys, Which::First);
    locate::of_place(path, text, error!(Invalid, "{cause}. The other is in {other}").at(keys))
}
