//! Reads adapters in the background, each on a thread of its own, so that neither a step nor another adapter waits.
//!
//! A read begins the moment its round arrives, however far behind the engine is. Its result joins the engine's inbox
//! behind that round, so the engine has always unloaded what makes room for it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::thread;

use omni_catalog::{Files, Places};
use omni_core::AdapterLoad;
use omni_models::{AdapterFiles, AdapterReader, HostAdapter};

use crate::engine::Input;

const CHANGED: &str = "its files have changed since the request came, or differ between hosts; send the request again \
    once every host has the whole file";

/// Starts the threads that read. Clones share their state.
#[derive(Clone)]
pub struct Readers {
    places: Arc<Places>,
    /// Set once the model is loaded.
    reader: Arc<OnceLock<AdapterReader>>,
    inbox: Sender<Input>,
}

impl Readers {
    pub fn new(places: Places, inbox: Sender<Input>) -> Self {
        Self { places: Arc::new(places), reader: Arc::default(), inbox }
    }

    pub fn model_loaded(&self, reader: AdapterReader) {
        self.reader.get_or_init(|| reader);
    }

    pub fn begin(&self, load: AdapterLoad) {
        let (readers, (number, id)) = (self.clone(), (load.number, load.id));
        let spawned = thread::Builder::new().name("adapter".into()).spawn(move || {
            let panicked = |_| Err("its reader panicked; please report this as a bug".into());
            let adapter = panic::catch_unwind(AssertUnwindSafe(|| readers.read(&load))).unwrap_or_else(panicked);
            readers.inbox.send(Input::Adapter { load: number, id, adapter }).ok();
        });
        if let Err(error) = spawned {
            let adapter = Err(format!("no thread could be started to read it: {error}; try again later"));
            self.inbox.send(Input::Adapter { load: number, id, adapter }).ok();
        }
    }

    fn read(&self, load: &AdapterLoad) -> Result<Box<HostAdapter>, String> {
        let read = |Files { weights, config }| self.reader.wait().read(&AdapterFiles { weights, config });
        match self.places.open(&load.source).and_then(|files| files.read_unchanged(read)) {
            Ok(Some(Ok(adapter))) if adapter.bytes <= load.bytes => Ok(Box::new(adapter)),
            Ok(Some(Ok(_)) | None) => Err(CHANGED.into()),
            Ok(Some(Err(bad))) => Err(bad.to_string()),
            Err(error) => Err(error.to_string()),
        }
    }
}
