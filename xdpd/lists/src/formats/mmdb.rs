//! Walks all the networks of a database in MaxMind's format.

use std::collections::HashMap;
use std::io::Read;

use maxminddb::PathElement::Key;
use maxminddb::{LookupResult, MaxMindDbError, Reader};

use crate::collector::Collector;
use crate::error::{Error, Result, quote};
use crate::options::Scalar;
use crate::{Asn, Country, Prefix};

/// Where the vendors' databases store the country and the ASN, in order of preference.
const COUNTRY_PATHS: [&[&str]; 4] = [
    &["country", "iso_code"],
    &["country_code"],
    &["country"],
    &["registered_country", "iso_code"],
];
const ASN_PATHS: [&[&str]; 3] =
    [&["autonomous_system_number"], &["asn"], &["traits", "autonomous_system_number"]];
/// Bounds the walk, which can be almost endless if a database shares child nodes. The limit is
/// several times the size of the largest real database.
const MAX_NETWORKS: usize = 1 << 26;

type Network<'a> = LookupResult<'a, Vec<u8>>;

pub(crate) fn read(mut input: impl Read, collector: &mut Collector) -> Result {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    let database = Reader::from_source(bytes).map_err(damaged)?;
    let (countries, asns) = (collector.selection.countries, collector.selection.asns);
    // Cache the decision by record, because millions of networks share a few records.
    let mut is_kept = HashMap::new();
    let (mut has_countries, mut has_asns) = (false, false);
    for (count, network) in database.networks(Default::default()).map_err(damaged)?.enumerate() {
        if count == MAX_NETWORKS {
            return Err(Error::whole(format!("it has more networks than the limit of {count}")));
        }
        let network = network.map_err(damaged)?;
        let is_kept = *is_kept.entry(network.offset()).or_insert_with(|| {
            if is_empty_record(&network) {
                return false;
            }
            let (country, asn) = (country(&network), asn(&network));
            has_countries |= country.is_some();
            has_asns |= asn.is_some();
            collector.selection.keeps(country, asn)
        });
        if (has_countries || has_asns) && countries.is_empty() && asns.is_empty() {
            return Err(Error::whole(
                "all of this database would be most of the Internet: choose from it with \
                 --countries or --asns (countries or asns in the config)",
            ));
        }
        if is_kept {
            let network = network.network().map_err(damaged)?;
            collector.push(0, Prefix::from(network.ip()).widened(network.prefix()))?;
        }
    }
    let lacks = |what| {
        let kind = quote(&database.metadata().database_type);
        Err(Error::whole(format!("the database {kind} names no {what}: use one that does")))
    };
    if !countries.is_empty() && !has_countries {
        return lacks("countries");
    }
    if !asns.is_empty() && !has_asns { lacks("autonomous systems") } else { Ok(()) }
}

/// Whether a record is empty, or has only flags that are false. A database of VPNs or attackers may
/// give such a record to every address that is *not* one of them.
///
/// The maxminddb crate can skip empty records, but they would not count against [`MAX_NETWORKS`].
fn is_empty_record(network: &Network<'_>) -> bool {
    let named_flags = || value::<HashMap<&str, bool>>(network, &[]);
    named_flags().is_some_and(|flags| !flags.values().any(|&is_set| is_set))
        || value::<Vec<bool>>(network, &[]).is_some_and(|flags| !flags.contains(&true))
        || value::<bool>(network, &[]) == Some(false)
}

/// Returns the value at `path`, or `None` if it is absent or of another type.
fn value<'a, T: serde::Deserialize<'a>>(network: &Network<'a>, path: &[&str]) -> Option<T> {
    network.decode_path(&path.iter().map(|key| Key(key)).collect::<Vec<_>>()).ok()?
}

fn country(network: &Network<'_>) -> Option<Country> {
    COUNTRY_PATHS.iter().find_map(|path| Country::parse(value(network, path)?))
}

fn asn(network: &Network<'_>) -> Option<Asn> {
    let asn_at = |path| match value(network, path)? {
        Scalar::Number(number) => number.try_into().ok().map(Asn),
        Scalar::Text(text) => Asn::parse(&text),
    };
    ASN_PATHS.into_iter().find_map(asn_at)
}

fn damaged(cause: MaxMindDbError) -> Error {
    let cause = quote(&cause.to_string());
    Error::whole(format!(
        "this is no MaxMind database, or a damaged one ({cause}): download it again"
    ))
}
