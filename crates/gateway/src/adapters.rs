//! Looks up a request's adapters in the catalog, on threads that may block.
//!
//! Few such threads run at once, and a request waits for one only so long. So a disk that hangs holds up only the
//! requests that need it.

use std::sync::Arc;
use std::time::Duration;

use omni_catalog::{Catalog, Version};
use omni_core::{AdapterSource, ScaledAdapter};
use omni_orchestrator::Error as JobError;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::request::{WantedAdapter, WantedBy, openai_names};
use crate::{Error, Offer, ValidRequest};

const THREADS: usize = 16;
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// The adapters that a server offers.
#[derive(Clone, Debug)]
pub struct Adapters {
    catalog: Arc<Catalog>,
    fixed_scales: Vec<f64>,
    threads: Arc<Semaphore>,
}

impl Adapters {
    /// `fixed_scales` has the scale of each adapter of `--lora-path`.
    pub fn new(catalog: Catalog, fixed_scales: Vec<f64>) -> Self {
        Self { catalog: Arc::new(catalog), fixed_scales, threads: Arc::new(Semaphore::new(THREADS)) }
    }

    pub(crate) fn fixed_scales(&self) -> &[f64] {
        &self.fixed_scales
    }

    async fn with_catalog<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Catalog) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let done = timeout(DISK_TIMEOUT, async {
            let (catalog, permit) = (self.catalog.clone(), self.threads.clone().acquire_owned().await);
            spawn_blocking(move || (work(&catalog), permit).0).await
        });
        let late = |_| {
            let seconds = DISK_TIMEOUT.as_secs();
            JobError::Unavailable(format!(
                "the disk of the adapters did not answer within {seconds} s; try again later"
            ))
        };
        Ok(done.await.map_err(late)?.map_err(|error| JobError::Failed(format!("cannot look up adapters: {error}")))?)
    }
}

impl Offer {
    /// Finds the present version of each of a request's adapters, and adds their warnings to the request's.
    pub async fn find_adapters(&self, request: &mut ValidRequest) -> Result<Vec<ScaledAdapter>, Error> {
        let Some(adapters) = self.adapters.as_ref().filter(|_| !request.adapters.is_empty()) else {
            return Ok(Vec::new());
        };
        let (wanted, served) = (request.adapters.clone(), self.names.clone());
        let (found, warnings) = adapters.with_catalog(move |catalog| find_all(catalog, &wanted, &served)).await??;
        request.warnings.extend(warnings.into_iter().map(Into::into));
        Ok(found)
    }

    /// The names of the adapters that a request's `model` can choose.
    pub(crate) async fn adapter_names(&self) -> Result<Vec<String>, Error> {
        let Some(adapters) = &self.adapters else { return Ok(Vec::new()) };
        let mut names = adapters.with_catalog(|catalog| catalog.places().names()).await?;
        names.retain(|name| name != "default" && !self.names.contains(name));
        Ok(names)
    }
}

/// Each adapter once, with the sum of its scales unless that is 0, and the warnings. `served` is the model's names.
fn find_all(
    catalog: &Catalog,
    wanted: &[WantedAdapter],
    served: &[String],
) -> Result<(Vec<ScaledAdapter>, Vec<String>), Error> {
    let (mut found, mut all_warnings) = (Vec::<ScaledAdapter>::new(), Vec::new());
    for WantedAdapter { by, scale } in wanted {
        let Version { adapter, warnings } = match find(catalog, by, served) {
            Err(Error::UnknownModel { asked, .. }) if openai_names::contains(&asked) => continue,
            outcome => outcome?,
        };
        if matches!(adapter.source, AdapterSource::Fixed(_)) && !matches!(by, WantedBy::Server(_)) {
            let name = &adapter.name;
            all_warnings.push(format!("the adapter `{name}` applies to every request already, so its scales add up"));
        }
        match found.iter_mut().find(|earlier| earlier.adapter.id == adapter.id) {
            // `lora` gives the scale of the adapter that `model` names.
            Some(_) if matches!(by, WantedBy::Model(_)) && !matches!(adapter.source, AdapterSource::Fixed(_)) => {}
            Some(earlier) => earlier.scale += *scale as f32,
            None => {
                found.push(ScaledAdapter { adapter, scale: *scale as f32 });
                all_warnings.extend(warnings);
            }
        }
    }
    found.retain(|scaled| scaled.scale != 0.0);
    Ok((found, all_warnings))
}

fn find(catalog: &Catalog, by: &WantedBy, served: &[String]) -> Result<Version, Error> {
    let unusable = |error: omni_catalog::Error| Error::Job(JobError::Adapter(error.to_string()));
    let known = || catalog.places().names();
    match by {
        WantedBy::Server(index) => catalog.get(&AdapterSource::Fixed(*index)).map_err(unusable),
        WantedBy::Lora(name) => catalog
            .find(name)
            .map_err(unusable)?
            .ok_or_else(|| Error::UnknownAdapter { asked: name.clone(), known: known() }),
        WantedBy::Model(name) => catalog
            .find(name)
            .map_err(unusable)?
            .ok_or_else(|| Error::UnknownModel { asked: name.clone(), served: [served, &known()].concat() }),
    }
}
