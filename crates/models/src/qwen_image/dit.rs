//! The dual-stream DiT, after diffusers' `QwenImageTransformer2DModel`.

use omni_backend::{Backend, Norm};

use super::config::{DitConfig, EPS, MLP_RATIO, PATCH};
use super::positions::Rope;
use crate::denoising::{Batch, Conditions, Timesteps};
use crate::family::{Denoiser, Positions, Rotations};
use crate::layers::{
    Context, DualStreamBlock, DualStreamSpec, FeedForward, ModulationLayers, ModulationSpec, Modulations, Normed,
    Projection, ResidualStream, Slot,
};
use crate::weights::Weights;
use crate::{Result, sampling};

/// The final norm has a scale and then a shift, which is the reverse of the blocks' order.
const FINAL_MODULATION: ModulationSpec = ModulationSpec { vectors: 2, used: 2, silu: true };

pub(super) struct Dit<B: Backend> {
    rope: Rope,
    zero_cond_t: bool,
    text_norm: Norm<B::Tensor>,
    text_in: Projection<B>,
    time_mlp: [Projection<B>; 2],
    modulations: Modulations<B>,
    image_in: Projection<B>,
    blocks: Vec<DualStreamBlock<B>>,
    final_modulation: Slot,
    image_out: Projection<B>,
}

impl<B: Backend> Dit<B> {
    pub fn new(weights: &Weights<'_, B>, config: &DitConfig) -> Result<Self> {
        let (width, patch, layers) = (config.width(), config.in_channels, config.num_layers);
        let mut modulations = ModulationLayers::new(width, true);
        let blocks = (0..layers).map(|index| {
            block(&weights.at("transformer_blocks").block(index), config, &mut modulations, index + 1 == layers)
        });
        let blocks = blocks.collect::<Result<_>>()?;
        let final_modulation = modulations.add(weights, "norm_out.linear", FINAL_MODULATION);
        let time = weights.at("time_text_embed.timestep_embedder");
        Ok(Self {
            rope: Rope::new(config),
            zero_cond_t: config.zero_cond_t,
            text_norm: weights.rms_norm("txt_norm", config.joint_attention_dim, EPS)?,
            text_in: Projection::new(weights, "txt_in", [width, config.joint_attention_dim], true)?,
            time_mlp: [
                Projection::new(&time, "linear_1", [width, Timesteps::SINUSOIDS], true)?,
                Projection::new(&time, "linear_2", [width, width], true)?,
            ],
            modulations: modulations.load(weights, width)?,
            image_in: Projection::from_patches(weights, "img_in", [width, patch], PATCH * PATCH, true)?,
            blocks,
            final_modulation,
            image_out: Projection::to_patches(weights, "proj_out", [patch, width], PATCH * PATCH, true)?,
        })
    }
}

/// Nothing reads the text after the attention of the `last` block, so that block needs only the text's first shift and scale.
fn block<B: Backend>(
    weights: &Weights<'_, B>,
    config: &DitConfig,
    modulations: &mut ModulationLayers,
    last: bool,
) -> Result<DualStreamBlock<B>> {
    let width = config.width();
    let mut slot = |name, used| modulations.add(weights, name, ModulationSpec { vectors: 6, used, silu: true });
    let spec = DualStreamSpec {
        heads: config.num_attention_heads,
        head_size: config.attention_head_dim,
        eps: EPS,
        bias: true,
        modulations: [slot("img_mod.1", 6), slot("txt_mod.1", if last { 2 } else { 6 })],
        mlp_names: ["img_mlp", "txt_mlp"],
        mlp: &|weights: &Weights<'_, B>| FeedForward::gelu(weights, ["net.0.proj", "net.2"], width, MLP_RATIO * width),
        text_ends: last,
    };
    DualStreamBlock::new(weights, &spec)
}

impl<B: Backend> Denoiser<B> for Dit<B> {
    fn embed_text(&self, cx: &Context<'_, B>, embedding: &B::Tensor) -> Result<B::Tensor> {
        self.text_in.forward(cx, &cx.norm(embedding, &self.text_norm)?)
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
        let sinusoids = timesteps.sinusoids(cx, |sigma, rate| sampling::level(sigma) * rate * 1000.0)?;
        let [first, second] = &self.time_mlp;
        self.modulations.forward(cx, &second.forward(cx, &cx.silu(&first.forward(cx, &sinusoids)?)?)?)
    }

    fn embed_image(&self, cx: &Context<'_, B>, patches: &B::Tensor) -> Result<B::Tensor> {
        self.image_in.forward(cx, patches)
    }

    fn references_at_timestep_zero(&self) -> bool {
        self.zero_cond_t
    }

    fn has_text_stream(&self) -> bool {
        true
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn main_input<'s, 'a>(&self, batch: &'s mut Batch<'a, B>) -> Result<Normed<'s, 'a, B>> {
        Ok(self.blocks[0].image_input(batch.image()))
    }

    fn run_block(&self, index: usize, batch: &mut Batch<'_, B>) -> Result<()> {
        self.blocks[index].forward(batch.image_and_text()?)
    }

    fn unembed(&self, stream: &mut ResidualStream<'_, B>) -> Result<B::Tensor> {
        stream.modulated(EPS, self.final_modulation, [1, 0]).project(&self.image_out)
    }
}
