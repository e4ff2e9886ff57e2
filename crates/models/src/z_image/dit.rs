//! The single-stream DiT, after diffusers' `ZImageTransformer2DModel`.
//!
//! Image and caption each pass through a refiner of their own, and then through the main layers as one sequence.

use std::ops::Range;

use omni_backend::{Backend, Modulation, Norm, Tensor};

use super::block::Block;
use super::config::{DitConfig, PATCH, SEQUENCE_MULTIPLE};
use super::positions::Rope;
use crate::denoising::{Batch, Conditions, Timesteps};
use crate::family::{Denoiser, Positions, Rotations};
use crate::layers::{
    Context, ModulationLayers, ModulationSpec, Modulations, Normed, Padding, Projection, ResidualStream, Slot,
    layer_norm,
};
use crate::weights::Weights;
use crate::{Result, sampling};

/// The hidden width of the timestep's MLP.
const TIME_HIDDEN: usize = 1024;
/// The final norm has a scale, and no shift.
const FINAL_MODULATION: ModulationSpec = ModulationSpec { vectors: 1, used: 1, silu: true };

pub(super) struct Dit<B: Backend> {
    rope: Rope,
    caption_norm: Norm<B::Tensor>,
    caption_in: Projection<B>,
    caption_padding: Padding<B>,
    caption_refiner: Vec<Block<B>>,
    time_scale: f32,
    time_mlp: [Projection<B>; 2],
    modulations: Modulations<B>,
    image_in: Projection<B>,
    image_padding: Padding<B>,
    image_refiner: Vec<Block<B>>,
    layers: Vec<Block<B>>,
    final_modulation: Slot,
    image_out: Projection<B>,
}

impl<B: Backend> Dit<B> {
    pub fn new(weights: &Weights<'_, B>, config: &DitConfig) -> Result<Self> {
        let (dim, time, patch) = (config.dim, config.time_width(), PATCH * PATCH * config.in_channels);
        let mut modulations = ModulationLayers::new(dim, true);
        let mut blocks = |name: &str, count: usize| -> Result<Vec<_>> {
            (0..count).map(|index| Block::new(&weights.at(name).block(index), config, Some(&mut modulations))).collect()
        };
        let (image_refiner, layers) =
            (blocks("noise_refiner", config.n_refiner_layers)?, blocks("layers", config.n_layers)?);
        let caption_refiner = (0..config.n_refiner_layers)
            .map(|index| Block::new(&weights.at("context_refiner").at(index), config, None));
        let last = weights.at(format!("all_final_layer.{PATCH}-1"));
        let final_modulation = modulations.add(&last, "adaLN_modulation.1", FINAL_MODULATION);
        Ok(Self {
            rope: Rope::new(config),
            caption_norm: weights.rms_norm("cap_embedder.0", config.cap_feat_dim, config.norm_eps)?,
            caption_in: Projection::new(weights, "cap_embedder.1", [dim, config.cap_feat_dim], true)?,
            caption_padding: Padding::new(weights, "cap_pad_token", dim, SEQUENCE_MULTIPLE)?,
            caption_refiner: caption_refiner.collect::<Result<_>>()?,
            time_scale: config.t_scale,
            time_mlp: [
                Projection::new(weights, "t_embedder.mlp.0", [TIME_HIDDEN, Timesteps::SINUSOIDS], true)?,
                Projection::new(weights, "t_embedder.mlp.2", [time, TIME_HIDDEN], true)?,
            ],
            modulations: modulations.load(weights, time)?,
            image_in: Projection::new(weights, &format!("all_x_embedder.{PATCH}-1"), [dim, patch], true)?,
            image_padding: Padding::new(weights, "x_pad_token", dim, SEQUENCE_MULTIPLE)?,
            image_refiner,
            layers,
            final_modulation,
            image_out: Projection::new(&last, "linear", [patch, dim], true)?,
        })
    }
}

impl<B: Backend> Denoiser<B> for Dit<B> {
    fn check_text(&self, length: usize) -> Result<()> {
        self.rope.check_caption(length)
    }

    fn embed_text(&self, cx: &Context<'_, B>, embedding: &B::Tensor) -> Result<B::Tensor> {
        let caption = self.caption_in.forward(cx, &cx.norm(embedding, &self.caption_norm)?)?;
        let padded = self.caption_padding.extend(cx, caption)?;
        let rotations = self.rope.caption(padded.rows());
        let mut stream = ResidualStream::whole(cx, padded, &rotations, false)?;
        self.caption_refiner.iter().try_for_each(|block| block.forward(&mut stream))?;
        stream.values()
    }

    fn rotations(&self, positions: &Positions) -> Rotations {
        self.rope.sequence(positions)
    }

    fn modulate(
        &self,
        cx: &Context<'_, B>,
        timesteps: &Timesteps,
        _: &Conditions<B::Tensor>,
    ) -> Result<Vec<B::Tensor>> {
        let sinusoids = timesteps.sinusoids(cx, |sigma, rate| sampling::time(sigma) * self.time_scale * rate)?;
        let [first, second] = &self.time_mlp;
        self.modulations.forward(cx, &second.forward(cx, &cx.silu(&first.forward(cx, &sinusoids)?)?)?)
    }

    fn embed_image(&self, cx: &Context<'_, B>, patches: &B::Tensor) -> Result<B::Tensor> {
        self.image_in.forward(cx, patches)
    }

    fn image_padding(&self) -> Option<&Padding<B>> {
        Some(&self.image_padding)
    }

    fn has_text_stream(&self) -> bool {
        false
    }

    fn blocks(&self) -> usize {
        self.image_refiner.len() + self.layers.len()
    }

    fn main_blocks(&self) -> Range<usize> {
        self.image_refiner.len()..self.blocks()
    }

    fn main_input<'s, 'a>(&self, batch: &'s mut Batch<'a, B>) -> Result<Normed<'s, 'a, B>> {
        Ok(self.layers[0].input(0, batch.joined()?))
    }

    fn run_block(&self, index: usize, batch: &mut Batch<'_, B>) -> Result<()> {
        match index.checked_sub(self.image_refiner.len()) {
            None => self.image_refiner[index].forward(batch.image()),
            Some(layer) => self.layers[layer].forward(batch.joined()?),
        }
    }

    fn unembed(&self, stream: &mut ResidualStream<'_, B>) -> Result<B::Tensor> {
        let scale = stream.vector(self.final_modulation, 0);
        stream.normed(&layer_norm(1e-6), Some(Modulation { scale, shift: None })).project(&self.image_out)
    }
}
