//! The three requests that a download takes: a revision's listing, a file's identity, and its bytes.
//!
//! They are the ones that `huggingface_hub` makes, so mirrors and proxies that serve it serve us. The `hf-hub` crate
//! is no substitute: 0.5 has no time-outs and expects headers on a ranged GET that mirrors send only for HEAD, and
//! 1.0 would double the dependencies. The token goes to the hub's own host, never to one that it redirects to.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::Error;
use crate::environment::Environment;

/// A transfer is given up after this many attempts in a row that get no further.
const ATTEMPTS: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_REDIRECTS: usize = 5;

/// A revision's commit and files.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// One file at one commit.
pub struct Remote {
    pub name: String,
    /// A hash of the contents, which names their blob.
    pub etag: String,
    pub size: u64,
    url: String,
}

pub struct Client<'a> {
    agent: Agent,
    environment: &'a Environment,
    repository: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, repository: &'a str) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("omni/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(environment.metadata_timeout))
            .timeout_connect(Some(environment.metadata_timeout))
            .timeout_per_read(Some(environment.metadata_timeout));
        Self { agent: config.build().into(), environment, repository }
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Error> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let endpoint = &self.environment.endpoint;
        let url = format!("{endpoint}/api/models/{}/revision/{}", self.repository, revision.replace('/', "%2F"));
        let response = self.send(self.agent.get(&url), &url, &format!("revision {revision}"))?;
        let info: Info =
            serde_json::from_reader(response.into_body().into_reader()).map_err(|error| network(&url, error))?;
        if !is_hash(&info.sha) {
            return Err(network(&url, "the reply names no commit"));
        }
        Ok(Listing { commit: info.sha, files: info.siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote, Error> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.environment.endpoint, self.repository);
        let mut location = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&location).config().max_redirects(0).build();
            let response = self.send(request, &url, name)?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            // A redirect within the hub leads to the headers. One to its storage carries them itself.
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                let origin: Vec<_> = url.splitn(4, '/').take(3).collect();
                location = origin.join("/") + path;
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_hash(etag));
            let length = header("content-length").filter(|_| response.status().is_success());
            let size = header("x-linked-size").or(length).and_then(|size| size.parse().ok());
            let (etag, size) = etag.zip(size).ok_or_else(|| network(&url, "the reply has no ETag or no size"))?;
            return Ok(Remote { name: name.into(), etag: etag.into(), size, url });
        }
        Err(network(&url, "too many redirects"))
    }

    /// Appends to `file` until it is whole, telling `progress` its length as it goes.
    pub fn download(&self, remote: &Remote, file: &mut File, path: &Path, progress: &dyn Fn(u64)) -> Result<(), Error> {
        let length = |file: &File| file.metadata().map(|metadata| metadata.len()).map_err(Error::disk(path));
        let (mut furthest, mut failures) = (0, 0);
        loop {
            let start = length(file)?;
            if start == remote.size {
                return Ok(());
            }
            let error = match self.transfer(remote, start, file, path, progress) {
                Ok(()) => return Ok(()),
                Err(error @ Error::Network { .. }) => error,
                Err(error) => return Err(error),
            };
            let reached = length(file)?;
            failures = if reached > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(reached);
            if failures == ATTEMPTS {
                return Err(error);
            }
            tracing::warn!("the download of {} broke off after {reached} bytes; resuming", remote.name);
            thread::sleep(FIRST_BACKOFF * 2u32.pow(failures - 1));
        }
    }

    fn transfer(
        &self,
        remote: &Remote,
        start: u64,
        file: &mut File,
        path: &Path,
        progress: &dyn Fn(u64),
    ) -> Result<(), Error> {
        let Remote { url, name, size, .. } = remote;
        let mut request =
            self.agent.get(url).config().timeout_per_read(Some(self.environment.download_timeout)).build();
        let resuming = (1..*size).contains(&start);
        if resuming {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = self.send(request, url, name)?;
        // A server may ignore the range and send everything.
        let mut done = if resuming && response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        file.set_len(done).map_err(Error::disk(path))?;

        let mut body = response.into_body().into_reader().take(size - done + 1);
        let mut buffer = vec![0; 1 << 20];
        while let read @ 1.. = body.read(&mut buffer).map_err(|error| network(url, error))? {
            file.write_all(&buffer[..read]).map_err(Error::disk(path))?;
            done += read as u64;
            progress(done);
        }
        if done != *size {
            return Err(network(url, format!("{done} bytes arrived instead of {size}")));
        }
        Ok(())
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>, url: &str, what: &str) -> Result<Response<Body>, Error> {
        if let Some(token) = &self.environment.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.header("accept-encoding", "identity").call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                Error::Denied { name: self.repository.into(), what: what.into(), status }
            }
            error => network(url, error),
        })
    }
}

fn network(url: &str, cause: impl ToString) -> Error {
    Error::Network { url: url.into(), cause: cause.to_string() }
}

/// Whether text from the network is fit to be a file's name.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}
