//! Qwen2.5-VL's vision tower, after transformers' `Qwen2_5_VisionTransformerPretrainedModel`. It turns a picture into the
//! rows that stand for it in a prompt.
//!
//! Pictures never see each other, so each is encoded alone, and cached by its content.

mod config;
mod patches;
mod processor;

use std::cell::RefCell;

use omni_backend::{Backend, Norm, Precision, Tensor};
use omni_core::InputImage;
use omni_parallel::{Rank, Tokens};

use self::config::TowerConfig;
pub(crate) use self::config::VisionConfig;
use self::patches::PatchOrder;
use crate::Result;
use crate::cache::{Cache, Key};
use crate::layers::{Context, FeedForward, Projection, ResidualStream, SelfAttention, padded_head_size};
use crate::weights::Weights;

/// The epsilon of every norm.
const EPS: f32 = 1e-6;
/// The pictures whose rows are kept. That is more than one request has, so its negative prompt finds them all.
pub(crate) const CACHED_PICTURES: usize = 8;

/// The tower, and its latest results.
pub(super) struct Vision<B: Backend> {
    tower: Tower<B>,
    results: RefCell<Cache<B, TowerInput>>,
}

impl<B: Backend> Vision<B> {
    /// `weights` are those of the whole text encoder.
    pub fn new(weights: &Weights<'_, B>, config: &VisionConfig) -> Result<Self> {
        // Some versions of transformers save the tower under the longer prefix.
        let prefix = if weights.contains("model.visual.patch_embed.proj.weight") { "model.visual" } else { "visual" };
        Ok(Self { tower: Tower::new(&weights.at(prefix), config)?, results: RefCell::new(Cache::new()) })
    }

    /// A row for each token of `image`, row by row from its top left.
    pub fn encode(&self, rank: &Rank<B>, image: &InputImage) -> Result<B::Tensor> {
        self.results.borrow_mut().get(TowerInput(image.clone()), &self.tower, rank).cloned()
    }
}

/// The tower's input, which is also the key that its output is cached by.
#[derive(Clone, PartialEq, Eq, Hash)]
struct TowerInput(InputImage);

impl<B: Backend> Key<B> for TowerInput {
    type Network = Tower<B>;
    type Value = B::Tensor;

    const CAPACITY: usize = CACHED_PICTURES;

    /// A model brings all pictures to about the same area.
    fn size(&self) -> usize {
        1
    }

    fn compute(&self, tower: &Tower<B>, rank: &Rank<B>) -> Result<B::Tensor> {
        tower.encode(rank, &self.0)
    }
}

struct Tower<B: Backend> {
    config: VisionConfig,
    embed_patches: Projection<B>,
    blocks: Vec<Block<B>>,
    merger_norm: Norm<B::Tensor>,
    /// The two layers that turn the joined patches of a token into its row.
    merger: [Projection<B>; 2],
}

struct Block<B: Backend> {
    /// Whether a patch attends to the whole picture, rather than to its own window.
    is_global: bool,
    attention_norm: Norm<B::Tensor>,
    attention: SelfAttention<B>,
    mlp_norm: Norm<B::Tensor>,
    mlp: FeedForward<B>,
}

impl<B: Backend> Tower<B> {
    fn new(weights: &Weights<'_, B>, config: &VisionConfig) -> Result<Self> {
        let (tower, merger) = (&config.tower, weights.at("merger"));
        let [frames, side] = [tower.temporal_patch_size, tower.patch_size].map(usize::from);
        let block = |index| Block::new(&weights.at("blocks").encoder_layer(index), tower, index);
        Ok(Self {
            config: config.clone(),
            embed_patches: Projection::from_video_conv(weights, "patch_embed.proj", tower.hidden_size, frames, side)?,
            blocks: (0..tower.depth).map(block).collect::<Result<_>>()?,
            merger_norm: merger.rms_norm("ln_q", tower.hidden_size, EPS)?,
            merger: [
                Projection::new(&merger, "mlp.0", [tower.joined_width(); 2], true)?,
                Projection::new(&merger, "mlp.2", [tower.out_hidden_size, tower.joined_width()], true)?,
            ],
        })
    }

    fn encode(&self, rank: &Rank<B>, image: &InputImage) -> Result<B::Tensor> {
        let (backend, tower) = (&rank.backend, &self.config.tower);
        let order = PatchOrder::new(tower, image.size());
        let cx = Context::single(rank, order.patches());
        let pixels = order.pixels(image, &self.config.processor.levels());
        let x = self.embed_patches.forward(&cx, &backend.upload(&pixels, tower.patch_values(), Precision::Model)?)?;

        let rotations = order.rotations(padded_head_size(tower.head_size()));
        let mut stream = ResidualStream::whole(&cx, x, &rotations, false)?;
        let (picture, windows) = (Tokens::whole(order.patches()), Tokens::all_whole(order.window_lengths()));
        for block in &self.blocks {
            stream.attend_within(if block.is_global { &picture } else { &windows });
            let output = block.attention.forward(stream.normed(&block.attention_norm, None))?;
            stream.add(output);
            let output = block.mlp.forward(stream.normed(&block.mlp_norm, None));
            stream.add(output);
        }

        let joined = stream.normed(&self.merger_norm, None).values()?.reshape(tower.joined_width());
        let (cx, [up, down]) = (Context::single(rank, joined.rows()), &self.merger);
        let tokens = down.forward(&cx, &backend.gelu(&up.forward(&cx, &joined)?)?)?;
        let runs: Vec<_> = order.runs_in_reading_order().map(|run| tokens.slice_rows(run)).collect();
        Ok(backend.concat(&runs, Precision::Model)?)
    }
}

impl<B: Backend> Block<B> {
    fn new(weights: &Weights<'_, B>, config: &TowerConfig, index: usize) -> Result<Self> {
        let TowerConfig { hidden_size: width, intermediate_size: inner, num_heads: heads, .. } = *config;
        Ok(Self {
            is_global: config.fullatt_block_indexes.contains(&index),
            attention_norm: weights.rms_norm("norm1", width, EPS)?,
            attention: SelfAttention::padded(&weights.at("attn"), ["qkv", "proj"], width, heads)?,
            mlp_norm: weights.rms_norm("norm2", width, EPS)?,
            mlp: FeedForward::padded_swiglu(&weights.at("mlp"), ["gate_proj", "up_proj", "down_proj"], width, inner)?,
        })
    }
}
