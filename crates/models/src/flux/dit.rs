//! The DiT, after diffusers' `FluxTransformer2DModel` and `Flux2Transformer2DModel`.

use omni_backend::Backend;

use super::PATCH;
use super::blocks::{SingleStreamBlock, dual_blocks, single_blocks};
use super::names::alias;
use super::positions::Rope;
use crate::checkpoint::{Component, Verdict, require};
use crate::denoising::{Batch, Conditions, Timesteps};
use crate::family::{Denoiser, Positions, Rotations};
use crate::layers::{
    Context, DualStreamBlock, ModulationLayers, ModulationSpec, Modulations, Normed, Projection, ResidualStream, Slot,
};
use crate::weights::{Part, Weights};
use crate::{Result, sampling};

/// The final norm has a scale and then a shift, which is the reverse of the blocks' order.
const FINAL_MODULATION: ModulationSpec = ModulationSpec { vectors: 2, used: 2, silu: true };
/// The noise level and the guidance are multiplied by this before they are embedded.
const TIME_SCALE: f32 = 1000.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    /// FLUX.1 has biases, GELU, a modulation for each block, and a vector of this width for the whole prompt.
    One { pooled_width: usize },
    /// FLUX.2 has no biases, SwiGLU, and three modulations that serve all blocks.
    Two,
}

/// A DiT as either version's config describes it.
#[derive(Clone)]
pub(super) struct Design {
    pub version: Version,
    pub heads: usize,
    pub head_size: usize,
    /// How much wider than the model its MLPs are.
    pub mlp_ratio: f64,
    pub dual_blocks: usize,
    pub single_blocks: usize,
    /// The values in a patch of latents, and in a row of the prompt's embedding.
    pub patch_width: usize,
    pub text_width: usize,
    pub embeds_guidance: bool,
    /// The epsilon of every norm.
    pub eps: f32,
    /// The features of a head that each axis of RoPE rotates.
    pub axes: Vec<u16>,
    pub theta: f64,
    /// See [`Rope::new`].
    pub reference_step: usize,
}

impl Design {
    pub fn width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The hidden features of every MLP.
    pub fn hidden(&self) -> usize {
        (self.width() as f64 * self.mlp_ratio) as usize
    }

    pub fn has_biases(&self) -> bool {
        self.version != Version::Two
    }

    /// The checks that both versions' configs need, in the keys that both have.
    pub fn check(&self, out_channels: Option<usize>) -> Verdict {
        require(
            ![self.dual_blocks, self.single_blocks, self.heads, self.head_size].contains(&0),
            "`num_layers`, `num_single_layers`, `num_attention_heads` and `attention_head_dim` must be positive",
        )?;
        require(out_channels.is_none_or(|out| out == self.patch_width), "`out_channels` must equal `in_channels`")?;
        require(self.axes.iter().all(|axis| axis.is_multiple_of(2)), "`axes_dims_rope` must be even")?;
        require(
            self.axes.iter().copied().map(usize::from).sum::<usize>() == self.head_size,
            "`axes_dims_rope` must add up to `attention_head_dim`",
        )
    }

    pub fn into_part<B: Backend>(self) -> Part<B, dyn Denoiser<B>> {
        Part::new(
            Component::TRANSFORMER,
            move |weights| Ok(Box::new(Dit::new(weights, &self)?) as Box<dyn Denoiser<B>>),
        )
        .with_aliases(alias)
    }
}

struct Dit<B: Backend> {
    rope: Rope,
    text_in: Projection<B>,
    /// The outputs of these three are added, and the modulations read the sum.
    time_in: Embedder<B>,
    guidance_in: Option<Embedder<B>>,
    pooled_in: Option<Embedder<B>>,
    modulations: Modulations<B>,
    image_in: Projection<B>,
    dual_blocks: Vec<DualStreamBlock<B>>,
    single_blocks: Vec<SingleStreamBlock<B>>,
    final_modulation: Slot,
    eps: f32,
    image_out: Projection<B>,
}

impl<B: Backend> Dit<B> {
    fn new(weights: &Weights<'_, B>, design: &Design) -> Result<Self> {
        let (width, patch, bias) = (design.width(), design.patch_width, design.has_biases());
        let mut modulations = ModulationLayers::new(width, bias);
        let dual_blocks = dual_blocks(weights, design, &mut modulations)?;
        let single_blocks = single_blocks(weights, design, &mut modulations)?;
        let final_modulation = modulations.add(weights, "norm_out.linear", FINAL_MODULATION);
        let (embedders, pooled_width) = match design.version {
            Version::One { pooled_width } => (weights.at("time_text_embed"), Some(pooled_width)),
            Version::Two => (weights.at("time_guidance_embed"), None),
        };
        let embedder = |name: &str, inputs| Embedder::new(&embedders.at(name), [width, inputs], bias);
        Ok(Self {
            rope: Rope::new(&design.axes, design.theta, design.reference_step),
            text_in: Projection::new(weights, "context_embedder", [width, design.text_width], bias)?,
            time_in: embedder("timestep_embedder", Timesteps::SINUSOIDS)?,
            guidance_in: design
                .embeds_guidance
                .then(|| embedder("guidance_embedder", Timesteps::SINUSOIDS))
                .transpose()?,
            pooled_in: pooled_width.map(|inputs| embedder("text_embedder", inputs)).transpose()?,
            modulations: modulations.load(weights, width)?,
            image_in: Projection::from_patches(weights, "x_embedder", [width, patch], PATCH * PATCH, bias)?,
            dual_blocks,
            single_blocks,
            final_modulation,
            eps: design.eps,
            image_out: Projection::to_patches(weights, "proj_out", [patch, width], PATCH * PATCH, bias)?,
        })
    }
}

impl<B: Backend> Denoiser<B> for Dit<B> {
    fn embed_text(&self, cx: &Context<'_, B>, embedding: &B::Tensor) -> Result<B::Tensor> {
        self.text_in.forward(cx, embedding)
    }

    fn rotations(&self, positions: &Positions) -> Rotations {
        self.rope.sequence(positions)
    }

    fn modulate(
        &self,
        cx: &Context<'_, B>,
        timesteps: &Timesteps,
        conditions: &Conditions<B::Tensor>,
    ) -> Result<Vec<B::Tensor>> {
        let sinusoids = timesteps.sinusoids(cx, |sigma, rate| sampling::level(sigma) * TIME_SCALE * rate)?;
        let mut sum = self.time_in.forward(cx, &sinusoids)?;
        if let Some(embedder) = &self.guidance_in {
            let guidance = conditions.guidance.expect("the family has a default for it");
            let sinusoids = timesteps.sinusoids(cx, |_, rate| guidance * TIME_SCALE * rate)?;
            sum = cx.add(&sum, embedder.forward(cx, &sinusoids)?)?;
        }
        if let Some(embedder) = &self.pooled_in {
            let pooled = conditions.pooled.as_ref().expect("the family's conditioner gives it");
            sum = cx.add(&sum, embedder.forward(cx, &cx.in_every_row(&pooled.vector)?)?)?;
        }
        self.modulations.forward(cx, &sum)
    }

    fn embed_image(&self, cx: &Context<'_, B>, patches: &B::Tensor) -> Result<B::Tensor> {
        self.image_in.forward(cx, patches)
    }

    fn has_text_stream(&self) -> bool {
        true
    }

    fn blocks(&self) -> usize {
        self.dual_blocks.len() + self.single_blocks.len()
    }

    fn main_input<'s, 'a>(&self, batch: &'s mut Batch<'a, B>) -> Result<Normed<'s, 'a, B>> {
        Ok(self.dual_blocks[0].image_input(batch.image()))
    }

    fn run_block(&self, index: usize, batch: &mut Batch<'_, B>) -> Result<()> {
        match index.checked_sub(self.dual_blocks.len()) {
            None => self.dual_blocks[index].forward(batch.image_and_text()?),
            Some(single) => self.single_blocks[single].forward(batch.joined()?),
        }
    }

    fn unembed(&self, stream: &mut ResidualStream<'_, B>) -> Result<B::Tensor> {
        stream.modulated(self.eps, self.final_modulation, [1, 0]).project(&self.image_out)
    }
}

/// Two layers with SiLU between them.
struct Embedder<B: Backend>([Projection<B>; 2]);

impl<B: Backend> Embedder<B> {
    fn new(weights: &Weights<'_, B>, [width, inputs]: [usize; 2], bias: bool) -> Result<Self> {
        let layer = |name, inputs| Projection::new(weights, name, [width, inputs], bias);
        Ok(Self([layer("linear_1", inputs)?, layer("linear_2", width)?]))
    }

    fn forward(&self, cx: &Context<'_, B>, x: &B::Tensor) -> Result<B::Tensor> {
        let Self([first, second]) = self;
        second.forward(cx, &cx.silu(&first.forward(cx, x)?)?)
    }
}
