//! The DiT's blocks: dual-stream ones, and then single-stream ones in which image and text share their weights.

use omni_backend::{Activation, Backend, RopePairs};

use super::dit::{Design, Version};
use crate::Result;
use crate::layers::{
    AttentionSpec, DualStreamBlock, DualStreamSpec, FeedForward, ModulationLayers, ModulationSpec, ResidualStream,
    SideBySide, Slot,
};
use crate::weights::Weights;

/// A shift, a scale and a gate for each sublayer of a stream.
const DUAL_MODULATION: ModulationSpec = ModulationSpec { vectors: 6, used: 6, silu: true };
const SINGLE_MODULATION: ModulationSpec = ModulationSpec { vectors: 3, used: 3, silu: true };

pub(super) fn dual_blocks<B: Backend>(
    weights: &Weights<'_, B>,
    design: &Design,
    modulations: &mut ModulationLayers,
) -> Result<Vec<DualStreamBlock<B>>> {
    let (&Design { version, heads, head_size, eps, .. }, width, hidden) = (design, design.width(), design.hidden());
    let mlp = |weights: &Weights<'_, B>| match version {
        Version::One { .. } => FeedForward::gelu(weights, ["net.0.proj", "net.2"], width, hidden),
        Version::Two => FeedForward::swiglu(weights, ["linear_in", "linear_in", "linear_out"], width, hidden),
    };
    let mut slots =
        |weights: &Weights<'_, B>, names: [&str; 2]| names.map(|name| modulations.add(weights, name, DUAL_MODULATION));
    let for_all = (version == Version::Two)
        .then(|| slots(weights, ["double_stream_modulation_img.linear", "double_stream_modulation_txt.linear"]));
    let block = |index| {
        let block = weights.at("transformer_blocks").block(index);
        let modulations = for_all.unwrap_or_else(|| slots(&block, ["norm1.linear", "norm1_context.linear"]));
        let (bias, mlp_names) = (design.has_biases(), ["ff", "ff_context"]);
        let spec = DualStreamSpec { heads, head_size, eps, bias, modulations, mlp_names, mlp: &mlp, text_ends: false };
        DualStreamBlock::new(&block, &spec)
    };
    (0..design.dual_blocks).map(block).collect()
}

pub(super) fn single_blocks<B: Backend>(
    weights: &Weights<'_, B>,
    design: &Design,
    modulations: &mut ModulationLayers,
) -> Result<Vec<SingleStreamBlock<B>>> {
    const FUSED: &str = "attn.to_qkv_mlp_proj";
    let (&Design { version, heads, head_size, eps, .. }, hidden) = (design, design.hidden());
    let (qkv, activation, ups, out) = match version {
        Version::One { .. } => {
            (["attn.to_q", "attn.to_k", "attn.to_v"], Activation::Gelu, &["proj_mlp"][..], "proj_out")
        }
        Version::Two => ([FUSED; 3], Activation::Swiglu, &[FUSED; 2][..], "attn.to_out"),
    };
    let attention = AttentionSpec {
        width: design.width(),
        heads,
        kv_heads: heads,
        head_size,
        qkv,
        qkv_bias: design.has_biases(),
        norms: Some(["attn.norm_q", "attn.norm_k"]),
        eps,
        pairs: RopePairs::Adjacent,
        out: Some(out),
        out_bias: design.has_biases(),
    };
    let for_all = (version == Version::Two)
        .then(|| modulations.add(weights, "single_stream_modulation.linear", SINGLE_MODULATION));
    let block = |index| {
        let block = weights.at("single_transformer_blocks").block(index);
        let modulation = for_all.unwrap_or_else(|| modulations.add(&block, "norm.linear", SINGLE_MODULATION));
        Ok(SingleStreamBlock { modulation, eps, layers: SideBySide::new(&block, &attention, activation, ups, hidden)? })
    };
    (0..design.single_blocks).map(block).collect()
}

pub(super) struct SingleStreamBlock<B: Backend> {
    modulation: Slot,
    eps: f32,
    layers: SideBySide<B>,
}

impl<B: Backend> SingleStreamBlock<B> {
    pub fn forward(&self, stream: &mut ResidualStream<'_, B>) -> Result<()> {
        let output = self.layers.forward(stream.modulated(self.eps, self.modulation, [0, 1]))?;
        stream.add_gated(output, self.modulation, 2);
        Ok(())
    }
}
