//! What the transports share. They answer from the moment their ports are bound; until there is a [`Service`], the
//! probes say so and requests wait.

use std::sync::Arc;

use omni_orchestrator::Stop;
use tokio::sync::watch;

use crate::{Error, Service};

/// What the gateway knows before the model is found.
pub struct Settings {
    /// The names to list.
    pub names: Vec<String>,
    /// The model as the command line named it.
    pub root: String,
    /// Any of these opens the API. If there are none, it is open to all.
    pub api_keys: Vec<String>,
}

/// The state behind both transports.
pub struct Gateway {
    pub(crate) settings: Settings,
    pub(crate) started: u64,
    pub(crate) service: watch::Receiver<Option<Arc<Service>>>,
}

impl Gateway {
    /// `service` is empty until the model is found. Closing it while it is empty refuses the requests that wait.
    pub fn new(settings: Settings, service: watch::Receiver<Option<Arc<Service>>>) -> Arc<Self> {
        Arc::new(Self { settings, started: crate::http::unix_time(), service })
    }

    /// Waits for the model to be found. If it never will be, the server is on its way down.
    pub(crate) async fn service(&self) -> Result<Arc<Service>, Error> {
        let found = self.service.clone().wait_for(Option::is_some).await.ok().and_then(|service| service.clone());
        found.ok_or(Error::Job(Stop::Shutdown.into()))
    }
}
