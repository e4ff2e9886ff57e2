//! A dry run of a model on one rank. It checks every tensor's name and shape, lists the weights to load and the
//! operations in use, and measures memory and arithmetic. It takes milliseconds, and reads no weights.

use std::rc::Rc;

use omni_backend::{Cost, DryRun, DryTensor, Operation, Patches, Precision, Tensor};
use omni_core::{
    Device, DiffusionParallelConfig, Footprint, InputImage, ModelShape, ModulationBytes, SequenceBytes, Size,
};
use omni_parallel::{Rank, Tokens};

use crate::Result;
use crate::adapters::Adapters;
use crate::cache::Key;
use crate::checkpoint::Checkpoint;
use crate::denoising::{Driver, ModulationKey, Step, Timesteps};
use crate::family::{Denoiser, Family, FamilySpec};
use crate::networks::{EncoderInput, Networks};
use crate::streaming::{Order, UseLog};
use crate::text::{CACHED_PICTURES, Embedding, Encoders, PromptInput};
use crate::weights::{Listed, Policy, Targets};

const CACHED_STEPS: usize = <ModulationKey<DryTensor> as Key<DryRun>>::CAPACITY;
/// The text tokens of the sample job.
const TEXT_TOKENS: usize = 32;
/// Room for the learned tokens that pad a sequence's image and its text.
const PAD_TOKENS: f64 = 64.0;
/// Room for the gaps between the activations in a GPU's arena, and for the temporaries of the CPU's operations.
const FRAGMENTATION: f64 = 1.25;
/// NCCL's buffers for one peer over NVLink, where they are largest: 16 channels of 12 MiB.
const NCCL_BYTES_PER_PEER: u64 = 192 << 20;
/// The peers that can be on NVLink. Buffers for the others are much smaller.
const NVLINK_PEERS: usize = 7;

/// What one rank needs of its device.
#[derive(Clone, Debug)]
pub struct Needs {
    /// Its memory.
    pub footprint: Footprint,
    /// Its memory while it draws by itself, if the layout is adaptive.
    pub solo_footprint: Option<Footprint>,
    /// Each kind of operation that it runs.
    pub operations: Vec<Operation>,
    /// The weights that could be streamed.
    pub(crate) order: Order,
}

pub(crate) struct Survey<'a> {
    /// The weights of the conditioner, the pooler, the denoiser and the VAE, each in the order that its constructor asks for them.
    pub weights: [Vec<Listed<'a>>; 4],
    pub needs: Needs,
    /// What adapters can change in this rank's share of the denoiser.
    pub targets: Targets,
    /// The dimensions of this rank's share. They are the model's own if the rank is alone.
    pub shape: ModelShape,
    /// Whether the VAE can encode.
    pub has_encoder: bool,
    /// See [`Vae::encoder_fault`](crate::vae::Vae::encoder_fault).
    pub encoder_fault: Option<String>,
}

impl<'a> Survey<'a> {
    pub fn run(
        family: &Family<DryRun>,
        checkpoint: &'a Checkpoint,
        policy: &Rc<Policy>,
        device: Device,
    ) -> Result<Self> {
        let mut survey = Self::run_as(false, family, checkpoint, policy, device)?;
        if policy.topology.config.adaptive {
            let (needs, solo) = (&mut survey.needs, Self::run_as(true, family, checkpoint, policy, device)?.needs);
            let new: Vec<_> = solo.operations.into_iter().filter(|own| !needs.operations.contains(own)).collect();
            needs.operations.extend(new);
            needs.solo_footprint = Some(solo.footprint);
        }
        Ok(survey)
    }

    /// Surveys a rank as it works with its replica, or `solo`.
    fn run_as(
        solo: bool,
        family: &Family<DryRun>,
        checkpoint: &'a Checkpoint,
        policy: &Rc<Policy>,
        device: Device,
    ) -> Result<Self> {
        let (dry, log, topology) = (DryRun::new(device == Device::Cuda), UseLog::default(), policy.topology);
        let ((mut networks, weights, targets), load) = dry.measure(|| -> Result<_> {
            let (conditioner, conditioner_weights) = family.conditioner.survey(checkpoint, policy, &dry, &log)?;
            let pooler = family.pooler.as_ref().map(|part| part.survey(checkpoint, policy, &dry, &log)).transpose()?;
            let (pooler, pooler_weights) = pooler.map(|(built, weights)| (built.network, weights)).unzip();
            let (denoiser, denoiser_weights) = family.denoiser.survey(checkpoint, policy, &dry, &log)?;
            let (vae, vae_weights) = family.vae.survey(checkpoint, policy, &dry, &log)?;
            // Chunks depend on the tokens of a pass, so the sample has none. They mostly save memory, and otherwise add
            // less than `FRAGMENTATION` allows.
            let config = DiffusionParallelConfig { chunk_tokens: None, ..topology.config };
            let rank = Rank::new(dry.clone(), Box::new(dry.clone()), config, topology.index);
            let driver = Driver::new(denoiser.network, denoiser.vectors);
            let networks =
                Networks::new(rank, Encoders { conditioner: conditioner.network, pooler }, driver, vae.network);
            Ok((
                networks,
                [conditioner_weights, pooler_weights.unwrap_or_default(), denoiser_weights, vae_weights],
                denoiser.targets,
            ))
        })?;
        networks.set_solo(solo);
        let (job, working) = (SampleJob::run(&mut networks, &family.spec, &log)?, networks.rank.topology);

        let peers = if device == Device::Cuda { (topology.config.replica_ranks() - 1).min(NVLINK_PEERS) } else { 0 };
        let buffers = peers as u64 * NCCL_BYTES_PER_PEER + dry.unpacked_bytes() as u64;
        let per_token = |bytes: f64| for_own_tokens(bytes, working.sequence().size);
        let unrounded_width = if job.pass.quantized_flops > 0.0 { targets.widest_input() } else { 0 };
        let footprint = Footprint {
            weights: load.kept_bytes as u64,
            overhead: device.runtime_bytes() + buffers + job.cache_bytes(&family.spec, topology.config.adaptive),
            branches: if working.config.cfg_parallel_size == 1 { 2 } else { 1 },
            cache_matrix: per_token(job.full_token_bytes as f64),
            adapter_byte: per_token(FRAGMENTATION),
            unrounded_input: per_token(FRAGMENTATION * dry.bytes(1, unrounded_width, Precision::Model) as f64),
            ..job.activations(&family.spec)
        };
        let shape = job.shape(&family.spec, networks.driver.denoiser());
        let operations = job.operations(topology.config.has_chunks() && !solo);
        let needs = Needs { footprint, solo_footprint: None, operations, order: job.order };
        let encoder_fault = networks.vae.encoder_fault().map(ToString::to_string);
        Ok(Self { weights, needs, targets, shape, has_encoder: networks.vae.has_encoder(), encoder_fault })
    }
}

/// So many `bytes` for each token that a rank holds of a sequence, which so many `ranks` share.
fn for_own_tokens(bytes: f64, ranks: usize) -> SequenceBytes {
    let token = bytes / ranks as f64;
    SequenceBytes { fixed: PAD_TOKENS * token, per_image_token: token, per_text_token: token }
}

/// The cost of each stage of one unguided job of the default size, with one reference if the model edits.
struct SampleJob {
    /// The tokens of the image and of the reference.
    image_tokens: usize,
    /// The text tokens that the denoiser sees, those of the vision tower included.
    text_tokens: usize,
    /// The vision tower's part of encoding the prompt, which `encode` leaves out.
    see: Cost,
    encode: Cost,
    encode_reference: Cost,
    start: Cost,
    /// For [`Timesteps::AT_ONCE`] steps.
    modulate: Cost,
    pass: Cost,
    /// If the job's text is [common](Tokens::common), a pass whose text is too long for that. Only its operations count.
    with_spread_text: Option<Cost>,
    /// See [`Driver::modulation_rows`].
    modulation_rows: usize,
    /// Decodes of two sizes, each with its image tokens.
    decodes: [(usize, Cost); 2],
    /// Encoding a picture to start from, at the same two sizes.
    encode_starts: [Cost; 2],
    /// The bytes of a token's latents in f32.
    latent_bytes: usize,
    /// The bytes of a text token as the denoiser keeps it.
    text_bytes: usize,
    /// The bytes of a token of the denoiser in f32.
    full_token_bytes: usize,
    order: Order,
}

impl SampleJob {
    fn run(networks: &mut Networks<DryRun>, spec: &FamilySpec, log: &UseLog) -> Result<Self> {
        let (dry, size, max) = (networks.rank.backend.clone(), spec.defaults.size, spec.max_size);
        let side = |side: u32, max: u32| side.min(max).max(spec.latents.token_side() as u32);
        let patches =
            spec.latents.patches(Size { width: side(size.width, max.width), height: side(size.height, max.height) });
        let latents = |patches: Patches| dry.tensor(patches.count(), spec.latents.token_width(), Precision::Full);

        // Without an encoder the model is refused, so its costs do not matter.
        let has_encoder = networks.vae.has_encoder();
        let reference = spec.images.references().map(|rule| rule.blank());
        let (references, encode_reference) = dry.measure(|| {
            let encoded = reference.iter().filter(|_| has_encoder);
            encoded.map(|own| networks.encode_reference(&own.for_vae, spec.latents)).collect::<Result<Vec<_>>>()
        })?;
        // The VAE's weights are never streamed, so their uses belong to no stage.
        log.take_groups();
        let seen = reference.and_then(|own| own.for_vision);
        let input = PromptInput::sample(&spec.prompts, seen.as_slice(), TEXT_TOKENS);
        let text_tokens = input.text_rows().len();
        networks.check(&input)?;
        let (_, see) = dry.measure(|| networks.embed_pictures(&input))?;
        let (embedding, encode) = dry.measure(|| networks.embed(input))?;
        let (sequence, start) = dry.measure(|| {
            networks.start(&embedding, spec.defaults.embedded_guidance, patches, &references, &Adapters::NONE)
        })?;
        let mut order = Order { prompt: log.take_groups(), ..Order::default() };
        let sigmas = &[1.0; Timesteps::AT_ONCE];
        let step = Step { sequence: &sequence, latents: &latents(patches), sigmas, index: 0 };
        let (_, modulate) = dry.measure(|| networks.driver.modulation(&networks.rank, &step))?;
        order.modulation = log.take_groups();
        // References may have a modulation of their own. It uses the same weights, which must not count as the pass's too.
        networks.driver.pack_modulation(&networks.rank, std::slice::from_ref(&step))?;
        log.take_groups();
        let (_, pass) = dry.measure(|| networks.predict(std::slice::from_ref(&step)))?;
        order.pass = log.take_groups();
        let has_text_stream = networks.driver.denoiser().has_text_stream();
        let may_be_common = has_text_stream && Tokens::common(networks.rank.topology, [text_tokens]).is_some();
        // The layers of a text that is too long to be common have other shapes, which a GPU should rehearse too.
        let pass_with_longest_text = || -> Result<_> {
            let rows = dry.tensor(spec.prompts.max_tokens(), embedding.rows.cols(), Precision::Model);
            let (longest, guidance) = (Embedding { rows, ..embedding }, spec.defaults.embedded_guidance);
            let sequence = &networks.start(&longest, guidance, patches, &references, &Adapters::NONE)?;
            networks.predict(&[Step { sequence, ..step }])
        };
        let with_spread_text =
            may_be_common.then(|| dry.measure(pass_with_longest_text)).transpose()?.map(|(_, cost)| cost);

        // Tiling starts beyond the size of one tile. From there on, memory grows linearly with or without it.
        let tiling = networks.rank.topology.config.vae_use_tiling;
        let least_side = if tiling { networks.vae.tiling.side / patches.side + 1 } else { 0 };
        let grids = [1, 4].map(|scale| {
            let [rows, cols] = [patches.rows, patches.cols].map(|side| scale * side.max(least_side));
            Patches { rows, cols, ..patches }
        });
        let [small, large] = grids.map(|grid| -> Result<_> {
            let input = latents(grid);
            Ok((grid.count(), dry.measure(|| networks.decode(&input, grid))?.1))
        });
        let [small_start, large_start] = grids.map(|grid| -> Result<_> {
            let size = spec.latents.size(grid.rows * grid.side, grid.cols * grid.side);
            let image = (has_encoder && spec.images.mask_grid().is_some()).then(|| InputImage::blank(size));
            Ok(dry.measure(|| image.map(|image| networks.vae.encode(&networks.rank, &image, grid)).transpose())?.1)
        });
        Ok(Self {
            image_tokens: patches.count() + references.iter().map(|own| own.patches.count()).sum::<usize>(),
            text_tokens,
            see,
            encode,
            encode_reference,
            start,
            modulate,
            pass,
            with_spread_text,
            modulation_rows: networks.driver.modulation_rows(),
            decodes: [small?, large?],
            encode_starts: [small_start?, large_start?],
            latent_bytes: dry.bytes(1, spec.latents.token_width(), Precision::Full),
            text_bytes: dry.bytes(1, sequence.text().cols(), Precision::Model),
            full_token_bytes: dry.bytes(1, sequence.text().cols(), Precision::Full),
            order,
        })
    }

    /// How many times longer than this job's prompt the longest is.
    fn longest_prompt(&self, spec: &FamilySpec) -> f64 {
        let vision_tokens =
            spec.images.references().map_or(0, |rule| rule.max_images * (self.text_tokens - TEXT_TOKENS));
        (spec.prompts.max_tokens() + vision_tokens) as f64 / (spec.prompts.preamble_tokens + self.text_tokens) as f64
    }

    /// The bytes of one timestep's modulation.
    fn modulation_bytes(&self) -> f64 {
        self.modulate.kept_bytes as f64 / Timesteps::AT_ONCE as f64
    }

    /// The memory of the caches when they are full. An adaptive layout has two of posteriors.
    fn cache_bytes(&self, spec: &FamilySpec, is_adaptive: bool) -> u64 {
        let embedding = self.encode.kept_bytes as f64 * self.longest_prompt(spec);
        let embeddings = spec.prompts.cached_prompts();
        let posteriors = <EncoderInput as Key<DryRun>>::CAPACITY * 2 * self.latent_bytes;
        let pictures = (1 + usize::from(is_adaptive)) * posteriors + CACHED_PICTURES * self.see.kept_bytes;
        (embeddings as f64 * embedding + CACHED_STEPS as f64 * self.modulation_bytes()) as u64 + pictures as u64
    }

    /// The terms of the footprint that depend on the jobs.
    fn activations(&self, spec: &FamilySpec) -> Footprint {
        let tokens = (self.image_tokens + self.text_tokens) as f64;
        let peak = |cost: &Cost| FRAGMENTATION * cost.peak_bytes as f64;
        let started = self.start.kept_bytes as f64 / tokens;
        let modulation = self.modulation_rows as f64 * self.modulation_bytes();
        let stepped = (peak(&self.pass) - modulation) / tokens;
        let [(small_tokens, small), (large_tokens, large)] =
            [0, 1].map(|size| (self.decodes[size].0, peak(&self.decodes[size].1).max(peak(&self.encode_starts[size]))));
        let decoded = (large - small) / (large_tokens - small_tokens) as f64;
        let text_stages = peak(&self.encode).max(peak(&self.start)) * self.longest_prompt(spec);
        let picture_stages = peak(&self.see).max(peak(&self.encode_reference));
        let modulating = peak(&self.modulate) - self.modulate.kept_bytes as f64;
        Footprint {
            // Beside what the denoising driver keeps of each sequence, a job keeps its latents, its last velocity, for
            // inpainting the original, its noise and the mask, and for UniPC two estimates and its last latents.
            state: SequenceBytes {
                // The modulation of references at timestep 0.
                fixed: modulation - self.modulation_bytes(),
                per_image_token: started + 8.0 * self.latent_bytes as f64,
                per_text_token: started + self.text_bytes as f64,
            },
            modulation: ModulationBytes {
                per_step: self.modulation_bytes(),
                steps_at_once: Timesteps::AT_ONCE as u64,
                cached_steps: CACHED_STEPS as u64,
                is_per_branch: spec.prompts.pooler.is_some(),
            },
            pass: SequenceBytes { fixed: modulation, per_image_token: stepped, per_text_token: stepped },
            decode: SequenceBytes {
                fixed: small - decoded * small_tokens as f64,
                per_image_token: decoded,
                per_text_token: 0.0,
            },
            least_activations: text_stages.max(modulating).max(small).max(picture_stages) as u64,
            ..Footprint::default()
        }
    }

    /// Each kind of operation, once. With chunks, any linear layer of a pass may also run beside an exchange.
    fn operations(&self, has_chunks: bool) -> Vec<Operation> {
        let vae = [&self.decodes[0].1, &self.encode_starts[0], &self.encode_reference];
        let stages = [&self.see, &self.encode, &self.start, &self.modulate, &self.pass];
        let stages = stages.into_iter().chain(&self.with_spread_text).chain(vae);
        let in_chunks = self.pass.operations.iter().filter_map(|operation| match *operation {
            Operation::Linear { shape, .. } if has_chunks => {
                Some(Operation::Linear { shape, beside_exchange: true, is_minor: false })
            }
            _ => None,
        });
        let mut operations = Vec::new();
        for operation in stages.flat_map(|cost| cost.operations.iter().copied()).chain(in_chunks) {
            if !operations.contains(&operation) {
                operations.push(operation);
            }
        }
        operations
    }

    fn shape(&self, spec: &FamilySpec, denoiser: &dyn Denoiser<DryRun>) -> ModelShape {
        let blocks = denoiser.blocks();
        let attention = self.pass.operations.iter().find_map(|operation| match operation {
            Operation::Attention(shape) => Some((shape.heads, shape.head_size)),
            _ => None,
        });
        let ((heads, head_size), (decoded_tokens, decode)) = (attention.unwrap_or_default(), &self.decodes[0]);
        let pixels_per_token = spec.latents.token_side().pow(2);
        let vision = spec.images.references().and_then(|rule| rule.vision);
        let block_flops_per_token = self.pass.gemm_flops / (blocks * (self.image_tokens + self.text_tokens)) as f64;
        ModelShape {
            pixels_per_token: pixels_per_token as u64,
            pixels_per_vision_token: vision.map_or(0, |vision| u64::from(vision.token_side).pow(2)),
            max_text_tokens: spec.prompts.max_text_tokens as u64,
            pads_text: spec.prompts.is_padded,
            heads,
            width: heads * head_size,
            blocks,
            main_blocks: denoiser.main_blocks().len(),
            block_flops_per_token,
            text_weights: (self.pass.weights_read / blocks as f64 - block_flops_per_token / 2.0).max(0.0),
            quantized_share: self.pass.quantized_flops / self.pass.gemm_flops,
            decode_flops_per_pixel: decode.gemm_flops / (decoded_tokens * pixels_per_token) as f64,
        }
    }
}
