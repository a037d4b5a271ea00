//! Turns a redirect's `Location` header into the URL to request next.
//!
//! Servers often break RFC 3986, as with spaces in a file name. This accepts what curl accepts.

use fluent_uri::{Uri, UriRef};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use xdpd_policy::Url;

/// The bytes that a request cannot carry. Bytes outside ASCII are always encoded too.
const UNSENDABLE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
/// `UNSENDABLE` plus the bytes that the URI resolver refuses. They are decoded again afterwards.
const UNRESOLVABLE: &AsciiSet =
    &UNSENDABLE.add(b'%').add(b'[').add(b']').add(b'\\').add(b'^').add(b'{').add(b'|').add(b'}');

/// `None` if the location does not lead to a URL of HTTP or HTTPS.
pub fn resolve(from: &Url, location: &[u8]) -> Option<Url> {
    let location = percent_encode(location.trim_ascii(), UNSENDABLE).to_string();
    let location = location.split('#').next().filter(|before| !before.is_empty())?;
    let (scheme, authority) = (from.0.scheme()?, from.0.authority()?);
    let url = if has_scheme(location) {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else {
        format!("{scheme}://{authority}{}", resolve_path(from.0.path(), location)?)
    };
    url.parse().ok()
}

fn has_scheme(location: &str) -> bool {
    location.split_once(':').is_some_and(|(scheme, _)| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    })
}

/// Returns the path and the query.
fn resolve_path(base_path: &str, relative: &str) -> Option<String> {
    const ANY_ORIGIN: &str = "http://host";
    let encode = |text: &str| percent_encode(text.as_bytes(), UNRESOLVABLE).to_string();
    // Without `./`, a colon in a file name would be taken for the end of a scheme.
    let start = if relative.starts_with(['/', '?']) { "" } else { "./" };
    let base = Uri::parse(format!("{ANY_ORIGIN}{}", encode(base_path))).ok()?;
    let relative = UriRef::parse(format!("{start}{}", encode(relative))).ok()?;
    let resolved = relative.resolve_against(&base).ok()?;
    let path = percent_decode_str(resolved.as_str().strip_prefix(ANY_ORIGIN)?);
    Some(path.decode_utf8_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(location: &[u8]) -> Option<String> {
        let from = "http://me:pw@[::1]:81/v[2]/latest?fields=a|b".parse().unwrap();
        resolve(&from, location).map(|url| url.to_string())
    }

    #[test]
    fn a_relative_location_is_followed_whatever_bytes_it_has() {
        for (location, path) in [
            (&b"drop list.txt"[..], "/v[2]/drop%20list.txt"),
            (b" ../../new lists/a%20b.txt#top ", "/new%20lists/a%20b.txt"),
            (b"/caf\xc3\xa9/caf\xe9", "/caf%C3%A9/caf%E9"),
            (b"/100%/{a}^b?ids[]=1|2&q=\"x y\"", "/100%/{a}^b?ids[]=1|2&q=%22x%20y%22"),
            (b"2030-01-31T10:00.txt", "/v[2]/2030-01-31T10:00.txt"),
            (b"?page=2", "/v[2]/latest?page=2"),
        ] {
            assert_eq!(follow(location), Some(format!("http://me:pw@[::1]:81{path}")));
        }
    }

    #[test]
    fn another_host_gets_no_login_and_another_scheme_is_refused() {
        assert_eq!(follow(b"//[::2]/a b").as_deref(), Some("http://[::2]/a%20b"));
        assert_eq!(follow(b"https://b.example/a b").as_deref(), Some("https://b.example/a%20b"));
        for location in ["", "ftp://b.example/a", "file:///etc/hosts", "mailto:a", "http://a b/"] {
            assert_eq!(follow(location.as_bytes()), None, "{location}");
        }
    }
}
