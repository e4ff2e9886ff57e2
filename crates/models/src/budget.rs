//! Fitting a model into a rank's memory: which weights to stream, and what to suggest if even that is not enough.

use omni_backend::Backend;
use omni_core::{Device, DiffusionParallelConfig, Fit, GIB, MemorySettings, Quantization, Workload};
use omni_parallel::Topology;

use crate::streaming::Order;
use crate::{Error, Model, Needs, Result};

/// The most tensor-parallel ranks to suggest, which are the GPUs of a large host.
const MOST_SUGGESTED_RANKS: usize = 8;
/// A rank that streams anyway streams a little more, to keep room for images of this many times the default area...
const SPARE_AREA: u64 = 2;
/// ...unless that takes more than one part in so many of its memory.
const SPARE_PARTS: u64 = 16;

impl Model {
    /// How a rank with these `needs` fits into `limit` bytes.
    pub fn fit(&self, needs: &Needs, limit: u64, settings: &MemorySettings) -> Fit {
        self.place(needs, limit, settings).0
    }

    /// The largest job that a rank keeps room for.
    pub fn reserved_job(&self, settings: &MemorySettings) -> Workload {
        Workload { adapter_token_bytes: self.adapter_room.token_bytes, ..settings.reserved_job(self.info()) }
    }

    /// The [fit](Self::fit), and the weights that it streams.
    fn place(&self, needs: &Needs, limit: u64, settings: &MemorySettings) -> (Fit, Order) {
        let job = self.reserved_job(settings);
        let solo = |larger_default| {
            let job = self.reserved_job(&MemorySettings { reserve: None, larger_default, ..*settings });
            needs.solo_footprint.map(|footprint| footprint.bytes(&[job], &[]))
        };
        // In the adaptive layout, a rank must manage the model's default size by itself. Larger images can always be spread.
        let resident = needs.footprint.bytes(&[job], &[]).max(solo(None).unwrap_or(0));
        let mut streamed = Order::default();
        if settings.offload && resident > limit {
            let larger = needs.footprint.bytes(&[Workload { image_tokens: SPARE_AREA * job.image_tokens, ..job }], &[]);
            let spare =
                if settings.reserve.is_some() { 0 } else { larger.saturating_sub(resident).min(limit / SPARE_PARTS) };
            streamed = needs.order.choose(resident + spare - limit);
        }
        let bytes = resident - streamed.saved_bytes();
        let fits_solo =
            solo(settings.larger_default).is_some_and(|resident| resident - streamed.saved_bytes() <= limit);
        (Fit { fits: bytes <= limit, fits_solo, bytes, streamed: streamed.streamed() }, streamed)
    }

    /// The weights that a rank must stream on `backend`, or the reason that it cannot run there at all.
    pub(crate) fn place_on(
        &self,
        backend: &impl Backend,
        device: Device,
        layout: DiffusionParallelConfig,
        needs: &Needs,
        settings: &MemorySettings,
    ) -> Result<(Fit, Order)> {
        let found = backend.device()?;
        let available = found.free_bytes.map_or(u64::MAX, |free| free + device.context_bytes());
        let cap = settings.cap(found.total_bytes);
        let limit = cap.min(available);
        // Streaming saves the CPU nothing, so there it only imitates a GPU that has a cap.
        let may_offload = device == Device::Cuda || cap < available;
        let settings = &MemorySettings { offload: settings.offload && may_offload, ..*settings };
        let (fit, streamed) = self.place(needs, limit, settings);
        if fit.fits {
            return Ok((fit, streamed));
        }
        if let (None, Some(size)) = (settings.reserve, settings.larger_default) {
            let placed =
                self.place_on(backend, device, layout, needs, &MemorySettings { larger_default: None, ..*settings })?;
            tracing::warn!(
                "there is no room for the default size, {size}; `--reserve-size {size}` says what would make some"
            );
            return Ok(placed);
        }

        // Whichever rank is refused first, its remedies must also do for the busiest.
        let needs = &self.needs(layout, device)?;
        let mut needed = fit.bytes.max(self.fit(needs, limit, settings).bytes);
        // Once weights are streamed, the rank with the largest share of them is not always the one that needs most.
        for index in 1..layout.tensor_parallel_size {
            let other = self.needs_at(Topology { config: layout, index }, device, &self.quantization)?;
            needed = needed.max(self.fit(&other, limit, settings).bytes);
        }
        let mut remedies = Vec::new();
        if cap < available && needed <= available {
            remedies.push(match found.total_bytes.filter(|_| settings.cap_bytes != Some(cap)) {
                Some(total) => format!("--gpu-memory-utilization {}", rounded_up(needed as f64 / total as f64)),
                None => format!("--max-gpu-memory {}", rounded_up(needed as f64 / GIB)),
            });
        }
        if may_offload && self.fit(needs, limit, &MemorySettings { offload: true, ..*settings }).fits {
            remedies.push("--offload auto".into());
        }
        let suits = |needs: &Needs| self.fit(needs, limit, settings).fits && backend.check(&needs.operations).is_ok();
        remedies.extend(self.remedies(layout, device, suits));
        let mut advice = Vec::new();
        advice.extend((!remedies.is_empty()).then(|| format!("pass `{}`", remedies.join("`, or `"))));
        advice.extend(settings.reserve.map(|size| format!("ask for a smaller image than {size}")));
        if needed - limit < self.adapter_room.cache_bytes {
            let excess = rounded_up((needed - limit) as f64 / GIB);
            advice.push(format!("take {excess} GiB off --lora-cache-size or the adapters of --lora-path"));
        }
        if needed > available {
            advice.push("stop other programs that use the device, or use one with more memory".into());
        }
        Err(Error::TooLarge { device: found.name, needed, available: limit, remedy: advice.join("; or ") })
    }

    /// For a model that does not fit on `layout`: the flags, each a remedy on its own, with which `suits` accepts it.
    pub fn remedies(
        &self,
        layout: DiffusionParallelConfig,
        device: Device,
        suits: impl Fn(&Needs) -> bool,
    ) -> Vec<String> {
        let works =
            |layout, with: &Quantization| self.needs_with(layout, device, with).is_ok_and(|needs| suits(&needs));
        let quantized = |layout| {
            let enough = self.quantization.smaller().into_iter().find(|(_, smaller)| works(layout, smaller));
            enough.map(|(flags, _)| flags)
        };
        let tiled = DiffusionParallelConfig { vae_use_tiling: true, ..layout };
        let tiling = works(tiled, &self.quantization).then(|| "--vae-use-tiling".into());
        let mut remedies: Vec<String> = quantized(layout).into_iter().chain(tiling).collect();
        if remedies.is_empty() {
            remedies.extend(quantized(tiled).map(|flags| flags + " --vae-use-tiling"));
        }
        // CPU ranks share one host's memory, so splitting the weights among them saves none.
        let most = if device == Device::Cuda { MOST_SUGGESTED_RANKS.min(self.info().shape.heads) } else { 0 };
        let split = (layout.tensor_parallel_size + 1..=most)
            .map(|tensor_parallel_size| DiffusionParallelConfig { tensor_parallel_size, adaptive: false, ..layout })
            .find(|&split| works(split, &self.quantization));
        remedies.extend(split.map(|split| format!("--num-gpus {} -tp {}", split.ranks(), split.tensor_parallel_size)));
        remedies
    }
}

/// A setting's value with three decimals, and never below `value`.
fn rounded_up(value: f64) -> f64 {
    (value * 1000.0 + 1.0).floor() / 1000.0
}
