//! Opening a public port.

use std::io::{self, ErrorKind};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, lookup_host};

/// Connections that may wait to be accepted. With the usual 128, the rest of a burst would wait a second to try again.
const BACKLOG: u32 = 4096;

pub async fn bind(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    listen(host, port).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("port {port} on {host} is in use; stop what holds it, or choose another {flag}")
        }
        _ => anyhow!("cannot listen on {host}, port {port}: {error}; check --host and {flag}"),
    })
}

/// Listens on the first of the host's addresses that will have it.
async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for address in lookup_host((host, port)).await? {
        outcome = outcome.or_else(|_: io::Error| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
    }
    outcome
}

/// Each request holds a descriptor, and many systems start a process with only 1,024 of those that it may have.
pub fn allow_more_connections() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
}
