//! An HTTP or HTTPS URL. Any part of it after the host may be a secret token.

use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use http::Uri;
use itertools::Itertools;

use crate::text::{Value, text_value};

/// An export has this in place of a token.
const REDACTED: &str = "REDACTED";
const SECRET_NAMES: [&str; 8] = ["token", "key", "secret", "pass", "auth", "sig", "licen", "cred"];

/// `Display` prints the whole URL, for the store. Messages must use [`Url::shown`].
#[derive(Clone, PartialEq, Eq, Display)]
pub struct Url(pub Uri);

impl Url {
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default()
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    /// The scheme, the host and the port.
    pub fn origin(&self) -> String {
        let port = self.0.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{}{port}", self.0.scheme_str().unwrap_or_default(), self.host())
    }

    /// The part that is safe to show: the origin, and the file's name if it has an extension.
    pub fn shown(&self) -> String {
        let (folder, file) = self.0.path().rsplit_once('/').unwrap_or_default();
        let file =
            Some(file).filter(|name| name.contains('.') && !name.split('.').any(looks_random));
        let path = match file {
            Some(file) if folder.is_empty() => format!("/{file}"),
            Some(file) => format!("/.../{file}"),
            None if self.0.path() == "/" => String::new(),
            None => "/...".into(),
        };
        self.origin() + &path
    }

    /// Returns the login, the values of parameters named like a secret, and random-looking parts.
    pub fn secrets(&self) -> Vec<&str> {
        let login = self.0.authority().and_then(|all| Some(all.as_str().rsplit_once('@')?.0));
        let in_path = self.0.path().split(['/', '.']).filter(|part| looks_random(part));
        let in_query = self.0.query().unwrap_or_default().split('&').filter_map(|parameter| {
            let (name, value) = parameter.split_once('=').unwrap_or(("", parameter));
            let is_named =
                SECRET_NAMES.iter().any(|secret| name.to_ascii_lowercase().contains(secret));
            (is_named || name.is_empty() && value.len() >= 8 || looks_random(value))
                .then_some(value)
        });
        let secrets = login.into_iter().chain(in_path).chain(in_query);
        secrets.filter(|secret| !secret.is_empty()).collect()
    }

    /// Hides the whole path and query, for an export to a client that is no admin. Unlike
    /// [`Url::redacted`], this is safe even if [`Url::secrets`] misses a token.
    pub fn withheld(&self) -> Self {
        match self.0.path_and_query().is_none_or(|rest| rest == "/") {
            true => self.redacted(),
            false => Self(format!("{}/{REDACTED}", self.origin()).parse().unwrap_or_default()),
        }
    }

    /// Replaces the secrets, for an export. The result is refused if it is put back in a config.
    pub fn redacted(&self) -> Self {
        let secrets = self.secrets();
        let hide = |part| if secrets.contains(&part) { REDACTED } else { part };
        let has_login =
            self.0.authority().is_some_and(|authority| authority.as_str().contains('@'));
        let login = if has_login { format!("://{REDACTED}@") } else { "://".into() };
        let segment = |text| str::split(text, '.').map(hide).join(".");
        let path = self.0.path().split('/').map(segment).join("/");
        let parameter = |text| str::splitn(text, 2, '=').map(hide).join("=");
        let query =
            self.0.query().map(|query| format!("?{}", query.split('&').map(parameter).join("&")));
        let text = self.origin().replacen("://", &login, 1) + &path + &query.unwrap_or_default();
        Self(text.parse().unwrap_or_default())
    }
}

/// Whether the text has a long run that mixes letters and digits, or upper and lower case.
fn looks_random(text: &str) -> bool {
    let is_mixed = |run: &str| {
        let has_digits = run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
        let capitals = run.matches(char::is_uppercase).count();
        run.len() >= 12 && (has_digits || (4..run.len() - 4).contains(&capitals))
    };
    text.split(['-', '_', '%']).any(is_mixed)
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(REDACTED) {
            return Err(format!(
                "an export has left a token out of this URL; put it back for {REDACTED}"
            ));
        }
        let is_http = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|host| !host.is_empty())
        };
        let url = text.parse().ok().filter(is_http);
        url.map(Self).ok_or_else(|| "that is no URL; write it like https://example.org/path".into())
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown())
    }
}

impl Value for Url {
    const COMMA_SEPARATES: bool = false;
}

text_value!(@serde Url);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_token_is_shown_or_exported_and_nothing_else_is_lost() {
        for (text, shown, exported) in [
            ("http://a.example:81/drop.txt", "http://a.example:81/drop.txt", None),
            (
                "https://a.example/v2/firehol_level1.netset?format=text",
                "https://a.example/.../firehol_level1.netset",
                None,
            ),
            ("https://me:pw@a.example/", "https://a.example", Some("https://REDACTED@a.example/")),
            (
                "https://a.example/get?cc=NZ&api_Key=x",
                "https://a.example/...",
                Some("https://a.example/get?cc=NZ&api_Key=REDACTED"),
            ),
            (
                "https://a.example/0f3a9c1b77de4410/x.csv",
                "https://a.example/.../x.csv",
                Some("https://a.example/REDACTED/x.csv"),
            ),
            (
                "https://a.example/0f3a9c1b77de4410.txt?t=0f3a9c1b77de",
                "https://a.example/...",
                Some("https://a.example/REDACTED.txt?t=REDACTED"),
            ),
        ] {
            let url: Url = text.parse().unwrap();
            assert_eq!(
                (&*url.shown(), &*url.redacted().to_string()),
                (shown, exported.unwrap_or(text))
            );
            assert!(exported.is_none_or(|redacted| {
                redacted.parse::<Url>().unwrap_err().contains("put it back")
            }));
        }
    }
}
