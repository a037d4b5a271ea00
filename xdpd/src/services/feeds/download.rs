//! Requests a feed's URL. It follows redirects itself, so no other host sees the feed's headers.

use std::io::{self, Read};
use std::time::{Duration, Instant, SystemTime};

use ureq::http::{HeaderMap, HeaderName, Response, StatusCode, header};
use ureq::{Body, BodyReader};
use xdpd_lists::MAX_LIST_BYTES;
use xdpd_policy::Url;

use super::location;
use super::progress::{CachedList, Failure};
use crate::transport::http;

const MAX_REDIRECTS: usize = 5;
/// The timeouts for a whole download, and for the start of each answer.
const TIMEOUT: Duration = Duration::from_secs(300);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Download {
    pub etag: Option<String>,
    pub last_modified: Option<String>,
    body: BodyReader<'static>,
    /// Why the body did not arrive whole.
    pub interruption: Option<String>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer).inspect_err(|cause| {
            if cause.kind() != io::ErrorKind::Interrupted {
                self.interruption = Some(format!("the download was cut off: {cause}"));
            }
        })
    }
}

/// Starts a download. Returns `None` if the server says that `copy` is still current.
pub fn get(
    first: &Url,
    headers: &HeaderMap,
    copy: Option<&CachedList>,
) -> Result<Option<Download>, Failure> {
    let (mut url, start) = (first.clone(), Instant::now());
    for _ in 0..=MAX_REDIRECTS {
        let client = http::client(TIMEOUT.saturating_sub(start.elapsed()));
        let agent = client.timeout_recv_response(Some(ANSWER_TIMEOUT)).build().new_agent();
        let mut request = agent.get(&url.0).header(header::ACCEPT_ENCODING, "gzip");
        for (name, value) in headers.iter().filter(|_| may_see_headers(first, &url)) {
            request = request.header(name, value);
        }
        let conditions = copy.into_iter().flat_map(|copy| {
            [(header::IF_NONE_MATCH, &copy.etag), (header::IF_MODIFIED_SINCE, &copy.last_modified)]
        });
        for (name, value) in conditions.filter_map(|(name, value)| Some((name, value.as_ref()?))) {
            request = request.header(name, value);
        }
        let response = request.call().map_err(|cause| Failure::outage(http::describe(cause)))?;
        match response.status() {
            StatusCode::NOT_MODIFIED if copy.is_some() => return Ok(None),
            StatusCode::OK => return begin(response).map(Some),
            status if status.is_redirection() => url = redirect(&url, &response)?,
            _ => return Err(refused(&response)),
        }
    }
    Err(Failure::refusal(format!("it redirects more than {MAX_REDIRECTS} times")))
}

fn may_see_headers(first: &Url, url: &Url) -> bool {
    first.origin().eq_ignore_ascii_case(&url.origin())
}

fn text(response: &Response<Body>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn begin(response: Response<Body>) -> Result<Download, Failure> {
    if response.body().content_length() > Some(MAX_LIST_BYTES) {
        return Err(Failure::refusal("the list is larger than the limit of 1 GiB"));
    }
    // Without a length or chunking, a truncated body looks complete, so keep no ETag or date.
    let has_an_end = response.body().content_length().is_some()
        || text(&response, header::TRANSFER_ENCODING).is_some();
    let [etag, last_modified] = [header::ETAG, header::LAST_MODIFIED]
        .map(|name| text(&response, name).filter(|_| has_an_end).map(Into::into));
    let body = response.into_body().into_reader();
    Ok(Download { etag, last_modified, body, interruption: None })
}

fn redirect(from: &Url, response: &Response<Body>) -> Result<Url, Failure> {
    let location = response.headers().get(header::LOCATION);
    match location.and_then(|value| location::resolve(from, value.as_bytes())) {
        Some(url) if from.is_https() && !url.is_https() => {
            Err(Failure::refusal("it redirects from HTTPS to plain HTTP"))
        }
        Some(url) => Ok(url),
        None => Err(Failure::refusal("it redirects to something that is no URL of HTTP")),
    }
}

pub fn refused(response: &Response<Body>) -> Failure {
    let status = response.status();
    let retry_after = text(response, header::RETRY_AFTER).and_then(|text| match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    });
    Failure {
        cause: format!("the server answered {status}"),
        is_outage: status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT,
        retry_after,
    }
}
