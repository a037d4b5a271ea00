//! Reads the files that hold tokens, anew for each use. No error message quotes their contents.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ureq::http::{HeaderMap, HeaderName, HeaderValue};
use xdpd_policy::Layers;
use xdpd_policy::error::one_line;

const MAX_BYTES: usize = 1 << 20;

fn shown(key: &str, path: &Path) -> String {
    format!("{key} {}", one_line(&path.display().to_string()))
}

/// Returns a file's text, trimmed. `key` is the config key that names the file, for errors.
pub fn text(key: &str, path: &Path) -> Result<String, String> {
    let (mut bytes, file) = (Vec::new(), shown(key, path));
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| format!("cannot read {file}: {cause}"))? > MAX_BYTES {
        return Err(format!("{file} is over the limit of 1 MiB"));
    }
    let text = xdpd_lists::decode_text(&bytes).map_err(|cause| format!("{file}: {cause}"))?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or(format!("{file} is empty"))
}

pub fn api_key(path: &Path) -> Result<HeaderValue, String> {
    let key = text("key_file", path)?.parse();
    key.map_err(|_| {
        format!("{} has more than a line; put the key alone in it", shown("key_file", path))
    })
}

/// Reads a file with one HTTP header on each line, like `Authorization: Bearer ...`.
pub fn headers(path: &Path) -> Result<HeaderMap, String> {
    let (text, mut headers) = (text("headers_file", path)?, HeaderMap::new());
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim);
    let is_header = |line: &str| !line.is_empty() && !line.starts_with('#');
    for (number, line) in (1..).zip(lines).filter(|(_, line)| is_header(line)) {
        let added = line.split_once(':').and_then(|(name, value)| {
            let name: HeaderName = name.trim().parse().ok()?;
            let value: HeaderValue = value.trim().parse().ok()?;
            value.to_str().ok()?;
            headers.try_append(name, value).ok()
        });
        let file = shown("headers_file", path);
        let advice = "write it like Name: value, in ASCII";
        added.ok_or(format!("{file}: line {number} is no header; {advice}"))?;
    }
    Ok(headers)
}

/// Replaces secrets in a message with `***`, since a server's answer may repeat what it was sent.
pub fn scrub<'a>(message: &str, secrets: impl IntoIterator<Item = &'a str>) -> String {
    // Match on the start of a secret, because the message may have truncated it.
    const ENOUGH: usize = 12;
    let words = secrets.into_iter().flat_map(|secret| secret.split([' ', ':']));
    let words = words.filter(|word| word.len() >= 4);
    words.fold(message.into(), |message: String, word| {
        let (head, tail) = word.split_at(word.floor_char_boundary(ENOUGH));
        let mut parts = message.split(head);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |text, part| {
            let same = part.chars().zip(tail.chars()).take_while(|(a, b)| a == b);
            text + "***" + &part[same.map(|pair| pair.0.len_utf8()).sum::<usize>()..]
        })
    })
}

/// Warns of unreadable token files. This is not an error, because the filter must still start.
pub fn unreadable_secrets(layers: &Layers) -> Vec<String> {
    let configs = layers.sets.values().filter_map(|set| set.config.as_ref());
    let of_sets = configs.flat_map(|config| {
        let for_feeds = config.feeds.headers_file.as_deref().and_then(|path| headers(path).err());
        [for_feeds, config.crowdsec.as_ref().and_then(|server| api_key(&server.key_file).err())]
    });
    let of_fleet = layers.file.fleet.iter().flat_map(|fleet| {
        [
            ("ca", &fleet.ca),
            ("cert", &fleet.cert),
            ("key", &fleet.key),
            ("password_file", &fleet.password_file),
        ]
    });
    let of_fleet = of_fleet.map(|(key, path)| text(key, path.as_ref()?).err());
    of_sets.chain(of_fleet).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_even_where_it_was_cut_short() {
        let message = "\"bad key 0123456789abcdefgh\"... or hunter2!";
        let secrets = ["Bearer 0123456789abcdefghijkl", "me:hunter2"];
        assert_eq!(scrub(message, secrets), "\"bad key ***\"... or ***!");
    }
}
