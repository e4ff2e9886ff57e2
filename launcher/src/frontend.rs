//! The public ports, and the HTTP and gRPC servers on them.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use omni_gateway::{Gateway, Service, Settings, grpc, http};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::watch;

use crate::cli::Serve;

/// Connections that may wait to be accepted. With the usual 128, the rest of a burst would wait a second to try again.
const BACKLOG: u32 = 4096;

/// The servers' tasks. The flag asks them to drain, and the channel closes when both have.
pub struct Frontend(watch::Sender<bool>);

/// Hands the servers their model. Dropping it unused refuses the requests that are waiting for one.
pub struct Publisher(watch::Sender<Option<Arc<Service>>>);

impl Frontend {
    /// Binds both ports and, unless the model is sure not to be found, prints them and starts to answer.
    pub async fn start(args: &Serve, names: Vec<String>) -> Result<(Self, Publisher)> {
        allow_more_connections();
        let http = bind(&args.host, args.port, "--port").await?;
        let grpc = bind(&args.host, args.grpc_port, "--grpc-port").await?;
        omni_hub::check_name(&args.engine.model)?;
        // One write, so that whoever has read the first line can read the second.
        let ports = format!("Listening on http://{}\nListening on grpc://{}\n", http.local_addr()?, grpc.local_addr()?);
        io::stdout().write_all(ports.as_bytes()).ok();

        let settings = Settings {
            names,
            root: args.engine.model.clone(),
            api_keys: args.api_key.clone(),
            max_queue: args.max_queue as usize,
        };
        let (publisher, service) = watch::channel(None);
        let gateway = Gateway::new(settings, service);
        let frontend = Self(watch::Sender::new(false));
        frontend.spawn(http::serve(gateway.clone(), http, frontend.asked_to_drain()));
        let grpc = grpc::serve(gateway, grpc, frontend.asked_to_drain());
        frontend.spawn(async { grpc.await.unwrap_or_else(|error| tracing::warn!("the gRPC server stopped: {error}")) });
        Ok((frontend, Publisher(publisher)))
    }

    /// Closes the ports, and waits for the open requests to be answered.
    pub async fn drain(&self) {
        self.0.send_replace(true);
        self.0.closed().await;
    }

    fn asked_to_drain(&self) -> impl Future<Output = ()> + use<> {
        let mut flag = self.0.subscribe();
        async move { drop(flag.wait_for(|draining| *draining).await) }
    }

    fn spawn(&self, server: impl Future<Output = ()> + Send + 'static) {
        let running = self.0.subscribe();
        tokio::spawn(async move {
            server.await;
            drop(running);
        });
    }
}

impl Publisher {
    pub fn publish(self, service: Service) {
        self.0.send_replace(Some(Arc::new(service)));
    }
}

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
fn allow_more_connections() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
}
