//! CLIP's text tower as a pooler, after transformers' `CLIPTextModel` (Radford et al., "Learning Transferable Visual Models
//! From Natural Language Supervision", 2021).
//!
//! The pooled vector is the last hidden state of the token that ends the prompt. The tower is causal, so the pads that
//! diffusers appends are never computed. It is so small that 8 bits would save nothing, and its layers are left out of them.

use std::ops::Range;

use omni_backend::{Backend, Modulation, Norm, NormKind, Precision, RopePairs, StoredRows, Tensor};
use omni_parallel::{Rank, Tokens};
use serde::Deserialize;

use super::TokenizerConfig;
use super::prompt::PoolerFormat;
use super::table::TokenTable;
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::layers::{AttentionSpec, Context, Normed, ResidualStream, SelfAttention, UnfusedFeedForward};
use crate::weights::{Part, Weights};
use crate::{Error, Result};

/// The `eos_token_id` of the published configs, which is wrong. transformers then takes a prompt's highest token for its end.
const MISTAKEN_END: u32 = 2;

/// `text_encoder/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct ClipConfig {
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f32,
    eos_token_id: u32,
}

/// What transformers assumes.
impl Default for ClipConfig {
    fn default() -> Self {
        Self {
            vocab_size: 49_408,
            hidden_size: 512,
            intermediate_size: 2048,
            num_hidden_layers: 12,
            num_attention_heads: 8,
            max_position_embeddings: 77,
            layer_norm_eps: 1e-5,
            eos_token_id: 49_407,
        }
    }
}

impl Config for ClipConfig {
    /// Keys for training, and for the projection that the pooled vector does not pass through.
    const INERT: &str = "architectures transformers_version dtype torch_dtype attn_implementation auto_map \
        attention_dropout dropout initializer_factor initializer_range bos_token_id pad_token_id projection_dim \
        output_hidden_states output_attentions return_dict";
    const FIXED: &[(&str, &str)] =
        &[("model_type", r#""clip_text_model""#), ("hidden_act", r#""quick_gelu""#), ("transformers_weights", "null")];

    fn check(&self) -> Verdict {
        let sizes = [self.hidden_size, self.intermediate_size, self.num_hidden_layers];
        require(!sizes.contains(&0), "`hidden_size`, `intermediate_size` and `num_hidden_layers` must be positive")?;
        require(
            self.hidden_size.is_multiple_of(self.num_attention_heads),
            "`num_attention_heads` must divide `hidden_size`",
        )?;
        require(self.max_position_embeddings >= 2, "`max_position_embeddings` must be at least 2")
    }
}

impl ClipConfig {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        index.class(Component::TEXT_ENCODER.folder, &["CLIPTextModel"])?;
        folder.config(Component::TEXT_ENCODER)
    }

    /// Reads the settings of its tokenizer.
    pub fn read_format(&self, folder: &Folder, index: &mut ModelIndex) -> Result<PoolerFormat> {
        let tokenizer = TokenizerConfig::of_clip(folder, index)?;
        Ok(PoolerFormat { max_tokens: tokenizer.max_tokens().min(self.max_position_embeddings), tokenizer })
    }

    pub fn into_part<B: Backend>(self) -> Part<B, Clip<B>> {
        Part::new(Component::TEXT_ENCODER, move |weights| Clip::new(weights, &self).map(Box::new))
    }
}

pub(crate) struct Clip<B: Backend> {
    config: ClipConfig,
    embeddings: TokenTable,
    positions: TokenTable,
    layers: Vec<Layer<B>>,
    final_norm: LayerNorm<B>,
}

struct Layer<B: Backend> {
    attention_norm: LayerNorm<B>,
    attention: SelfAttention<B>,
    mlp_norm: LayerNorm<B>,
    mlp: UnfusedFeedForward<B>,
}

/// A LayerNorm with a weight and a bias. The bias is applied as a modulation's shift.
struct LayerNorm<B: Backend> {
    norm: Norm<B::Tensor>,
    bias: Modulation<B::Tensor>,
}

impl<B: Backend> Clip<B> {
    fn new(weights: &Weights<'_, B>, config: &ClipConfig) -> Result<Self> {
        // Published files have this prefix, and transformers 5 saves without it.
        let (prefixed, tokens) = (weights.at("text_model"), "embeddings.token_embedding.weight");
        let (weights, width) = (if weights.contains(tokens) { weights } else { &prefixed }, config.hidden_size);
        let positions = "embeddings.position_embedding.weight";
        let layers =
            (0..config.num_hidden_layers).map(|index| Layer::new(&weights.at("encoder.layers").at(index), config));
        Ok(Self {
            config: config.clone(),
            embeddings: TokenTable::new(weights, tokens, [config.vocab_size, width])?,
            positions: TokenTable::new(weights, positions, [config.max_position_embeddings, width])?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: LayerNorm::new(weights, "final_layer_norm", config)?,
        })
    }

    /// Refuses tokens that cannot be pooled.
    pub(super) fn check(&self, tokens: &[u32]) -> Result<()> {
        if !(1..=self.config.max_position_embeddings).contains(&tokens.len()) {
            let count = tokens.len();
            return Err(Error::InvalidJob(format!(
                "CLIP cannot take {count} tokens: use the tokenizer that belongs to it"
            )));
        }
        self.embeddings.check(tokens)
    }

    /// The tokens of a prompt up to the one that ends it.
    fn until_end<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        let end_token = self.config.eos_token_id;
        let end_token = if end_token == MISTAKEN_END { tokens.iter().max() } else { Some(&end_token) };
        &tokens[..=tokens.iter().position(|token| Some(token) == end_token).unwrap_or(0)]
    }

    /// For the [checked](Self::check) tokens of each prompt, the pooled vector, as one row.
    pub(super) fn pool(&self, rank: &Rank<B>, prompts: &[&[u32]]) -> Result<Vec<B::Tensor>> {
        let (backend, width) = (&rank.backend, self.config.hidden_size);
        let prompts: Vec<_> = prompts.iter().map(|tokens| self.until_end(tokens)).collect();
        let packed = Tokens::all_whole(prompts.iter().map(|tokens| tokens.len()));
        let positions: Vec<_> = prompts.iter().flat_map(|tokens| 0..tokens.len() as u32).collect();

        let mut values = self.embeddings.read(&prompts.concat())?;
        values.iter_mut().zip(self.positions.read(&positions)?).for_each(|(value, position)| *value += position);
        let x = backend.upload(&values, width, Precision::Model)?;
        let mut stream = ResidualStream::unrotated(Context::single(rank, x.rows()), x, true);
        stream.attend_within(&packed);
        for layer in &self.layers {
            let output =
                layer.attention.forward_by(layer.attention_norm.of(&mut stream), |op, _| backend.attention(&op))?;
            stream.add(output);
            let output = layer.mlp.forward(layer.mlp_norm.of(&mut stream));
            stream.add(output);
        }
        // Copies of the last rows let the others be freed.
        let states = self.final_norm.of(&mut stream).values()?;
        let copy = |rows: Range<usize>| -> Result<_> {
            Ok((backend.empty(1, width, Precision::Model)?, states.slice_rows(rows.end - 1..rows.end)))
        };
        let copies = packed.packing.sequences().map(copy).collect::<Result<Vec<_>>>()?;
        backend.copy(&copies)?;
        Ok(copies.into_iter().map(|(vector, _)| vector).collect())
    }
}

impl<B: Backend> Layer<B> {
    fn new(weights: &Weights<'_, B>, config: &ClipConfig) -> Result<Self> {
        let ClipConfig { hidden_size: width, intermediate_size: inner, num_attention_heads: heads, .. } = *config;
        let attention = AttentionSpec {
            width,
            heads,
            kv_heads: heads,
            head_size: width / heads,
            qkv: ["q_proj", "k_proj", "v_proj"],
            qkv_bias: true,
            norms: None,
            eps: config.layer_norm_eps,
            pairs: RopePairs::Halves,
            out: Some("out_proj"),
            out_bias: true,
        };
        Ok(Self {
            attention_norm: LayerNorm::new(weights, "layer_norm1", config)?,
            attention: SelfAttention::new(&weights.at("self_attn"), &attention)?,
            mlp_norm: LayerNorm::new(weights, "layer_norm2", config)?,
            mlp: UnfusedFeedForward::new(&weights.at("mlp"), B::quick_gelu, (&["fc1"], "fc2"), [width, inner], true)?,
        })
    }
}

impl<B: Backend> LayerNorm<B> {
    fn new(weights: &Weights<'_, B>, name: &str, config: &ClipConfig) -> Result<Self> {
        let (weights, width) = (weights.at(name), config.hidden_size);
        let [weight, shift] = [weights.vector("weight", width)?, weights.vector("bias", width)?].map(Some);
        Ok(Self {
            norm: Norm { kind: NormKind::Layer, weight, eps: config.layer_norm_eps },
            bias: Modulation { scale: weights.stack([StoredRows::zeros(1, width)]), shift },
        })
    }

    fn of<'s, 'a>(&self, stream: &'s mut ResidualStream<'a, B>) -> Normed<'s, 'a, B> {
        stream.normed(&self.norm, Some(self.bias.clone()))
    }
}
