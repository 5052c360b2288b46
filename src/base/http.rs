//! Outbound HTTP, with a deadline, a size limit and no redirects.

mod rotating_client;

use std::error::Error;
use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, redirect};
use url::{Host, Url, form_urlencoded};

pub use self::rotating_client::RotatingClient;
use super::tls::certificates;

/// How long an outbound connection is reused. Its replacement resolves the host name again.
pub const MAX_CONNECTION_AGE: Duration = Duration::from_secs(30);

/// A client that trusts `ca_pem` alone if given, and otherwise the system's roots.
pub fn client(url: &Url, ca_pem: Option<&str>, timeout: Duration) -> Result<ClientBuilder, String> {
    let mut builder = Client::builder()
        .user_agent(concat!("toolgate/", env!("CARGO_PKG_VERSION")))
        .timeout(timeout)
        .redirect(redirect::Policy::none());
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    match ca_pem {
        Some(pem) => {
            let roots = certificates(pem)?.into_iter().map(|root| Certificate::from_der(&root));
            let roots = roots.collect::<Result<Vec<_>, _>>().map_err(|error| causes(&error))?;
            Ok(builder.tls_certs_only(roots))
        }
        // Loading the system's roots takes tens of milliseconds, and fails in an image without any.
        None if url.scheme() == "http" => Ok(builder.tls_certs_only([])),
        None => Ok(builder),
    }
}

pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| causes(&error))? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Err(format!("the answer is larger than {} KiB", limit >> 10));
        }
    }
    Ok(body)
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("`{text}` is not a URL that starts with `https://` or `http://`"))
}

/// `name` says what the URL is, for the message.
pub fn check_bare(url: &Url, name: &str) -> Result<(), String> {
    (url.query().is_none() && url.fragment().is_none() && !url.authority().contains('@'))
        .ok_or_else(|| format!("{name} has no query, fragment or user name"))
}

/// With or without a trailing slash.
pub fn is_same_url(left: &str, right: &str) -> bool {
    left.strip_suffix('/').unwrap_or(left) == right.strip_suffix('/').unwrap_or(right)
}

/// A client's credentials, by RFC 6749 section 2.3.1.
pub fn as_client(request: RequestBuilder, id: &str, secret: &str) -> RequestBuilder {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    request.basic_auth(encode(id), Some(encode(secret)))
}

/// Whether nobody on the path can read or change what is sent.
pub fn is_private(url: &Url) -> bool {
    url.scheme() == "https" || is_loopback(url)
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// An error and its sources on one line; the outermost alone rarely names the cause.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
