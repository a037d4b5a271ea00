//! How wide a set's entries may be. One typo, such as /2 for /24, can shut out much of the Internet.

use serde::{Deserialize, Serialize};
use xdpd_lists::{Family, Prefix};

use crate::error::{Result, bail};

/// The blocks that Internet hosts send from, as (first 16 bits, prefix length). The rest is
/// multicast, reserved or unallocated, and bogon lists cover it with very short prefixes.
const IN_USE_V4: [(u16, u8); 3] = [(0x0000, 1), (0x8000, 2), (0xC000, 3)];
const IN_USE_V6: [(u16, u8); 7] = [
    (0x2001, 16),
    (0x2002, 15),
    (0x2400, 11),
    (0x2600, 10),
    (0x2800, 12),
    (0x2A00, 11),
    (0x2C00, 12),
];

/// The shortest prefix lengths that a set accepts, if its config gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Widths {
    pub min_prefix4: Option<u8>,
    pub min_prefix6: Option<u8>,
}

/// Where an entry comes from. This decides the shortest prefix if the set's config gives none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Oversight {
    /// No default limit: the entry is from the config, its files, a limit, the fleet or `--force`.
    Trusted,
    /// For a ban that is typed or that CrowdSec sends: /8, or /16 in IPv6.
    SingleEntry,
    /// For a list: /6, or /12 in IPv6, since large countries have such blocks. Bogons may be wider.
    List,
}

impl Oversight {
    fn shortest(self, prefix: Prefix) -> u8 {
        match (self, prefix.family()) {
            (Self::Trusted, _) => 0,
            (Self::SingleEntry, Family::V4) => 8,
            (Self::SingleEntry, Family::V6) => 16,
            (Self::List, Family::V4) if prefix.length() >= 6 || is_in_use(prefix) => 6,
            (Self::List, Family::V6) if prefix.length() >= 12 || is_in_use(prefix) => 12,
            (Self::List, _) => 0,
        }
    }
}

fn is_in_use(prefix: Prefix) -> bool {
    let blocks = if prefix.family() == Family::V4 { &IN_USE_V4[..] } else { &IN_USE_V6 };
    blocks.iter().any(|&(start, length)| {
        Prefix::from_bits(prefix.family(), u128::from(start) << 112, length).overlaps(prefix)
    })
}

impl Widths {
    pub fn check(self, prefix: Prefix, oversight: Oversight) -> Result<()> {
        let (key, configured) = match prefix.family() {
            Family::V4 => ("min_prefix4", self.min_prefix4),
            Family::V6 => ("min_prefix6", self.min_prefix6),
        };
        let shortest = configured.unwrap_or_else(|| oversight.shortest(prefix));
        if prefix.length() < shortest {
            let advice = format!("narrow it, or lower {key}");
            bail!(Invalid, "{prefix} is wider than {key} = {shortest} allows; {advice}");
        }
        Ok(())
    }

    /// Checks an entry from the API. `--force` lifts a default limit, but not one in the config.
    pub fn check_request(self, prefix: Prefix, oversight: Oversight) -> Result<()> {
        self.check(prefix, Oversight::Trusted)?;
        if self.check(prefix, oversight).is_err() {
            let shortest = oversight.shortest(prefix);
            let advice = "if it is meant, an admin can give --force";
            bail!(Invalid, "{prefix} is wider than /{shortest}, which is usually a typo; {advice}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use xdpd_lists::Block;

    use super::*;

    fn allows(widths: Widths, text: &str, oversight: Oversight) -> bool {
        let block: Block = text.parse().unwrap();
        block.prefixes().all(|prefix| widths.check(prefix, oversight).is_ok())
    }

    #[test]
    fn a_list_may_have_bogons_and_countries_but_no_large_part_of_the_internet() {
        for (text, as_ban, in_list) in [
            ("10.0.0.0/8", true, true),
            ("214.0.0.0/7", false, true),
            ("16.0.0.0/6", false, true),
            ("224.0.0.0/3", false, true),
            ("240.0.0.0/4", false, true),
            ("8.0.0.0/5", false, false),
            ("192.0.1.0/2", false, false),
            ("128.0.0.0/1", false, false),
            ("0.0.0.0-255.255.255.255", false, false),
            ("2630::/16", true, true),
            ("2c00::/13", false, true),
            ("::/8", false, true),
            ("fc00::/7", false, true),
            ("3000::/4", false, true),
            ("2001:db8::/3", false, false),
            ("2a01:4f8::/6", false, false),
            ("::/0", false, false),
        ] {
            let found = [Oversight::SingleEntry, Oversight::List, Oversight::Trusted]
                .map(|oversight| allows(Widths::default(), text, oversight));
            assert_eq!(found, [as_ban, in_list, true], "{text}");
        }
    }

    #[test]
    fn a_limit_in_the_config_holds_for_everyone() {
        let widths = Widths { min_prefix4: Some(4), min_prefix6: None };
        for oversight in [Oversight::SingleEntry, Oversight::List, Oversight::Trusted] {
            assert!(allows(widths, "16.0.0.0/4", oversight));
            assert!(!allows(widths, "224.0.0.0/3", oversight));
        }
    }
}
