//! The Qwen3 decoder as a text encoder, after transformers' `Qwen3Model`.
//!
//! It is causal, so the padding that diffusers appends and then drops is never computed. The embedding table stays in
//! the file: a prompt needs a few of its rows, and the device is spared the other 150,000.

use omni_backend::{Backend, Branch, Norm, Precision, RopePairs, Tensor};
use omni_parallel::{Rank, Tokens};
use serde::Deserialize;

use crate::checkpoint::{Config, Table, Weights, require};
use crate::layers::{AttentionSpec, Context, SelfAttention, SwiGlu};
use crate::stream::Stream;
use crate::{Error, Result};

/// `text_encoder/config.json`, as transformers 4 or 5 writes it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct QwenConfig {
    model_type: String,
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    hidden_act: String,
    rms_norm_eps: f32,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Debug, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    rope_theta: Option<f32>,
}

impl QwenConfig {
    fn theta(&self) -> f32 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(f32::NAN)
    }
}

impl Config for QwenConfig {
    fn check(&self) -> std::result::Result<(), String> {
        let mut ropes = self.rope_scaling.iter().chain(&self.rope_parameters);
        let (heads, kv_heads) = (self.num_attention_heads, self.num_key_value_heads);
        require(self.model_type == "qwen3", "`model_type` must be qwen3")?;
        require(self.hidden_act == "silu", "`hidden_act` must be silu")?;
        require(!self.use_sliding_window, "`use_sliding_window` must be false")?;
        require(ropes.all(|rope| rope.rope_type.as_deref() == Some("default")), "`rope_type` must be default")?;
        require(self.theta() > 0.0, "`rope_theta` must be given")?;
        let sizes = [self.num_hidden_layers, self.hidden_size, self.intermediate_size];
        require(!sizes.contains(&0), "`num_hidden_layers`, `hidden_size` and `intermediate_size` must be positive")?;
        require(self.head_dim > 0 && self.head_dim.is_multiple_of(2), "`head_dim` must be even")?;
        require(heads > 0 && heads.is_multiple_of(kv_heads), "`num_key_value_heads` must divide `num_attention_heads`")
    }
}

pub(crate) struct Qwen<T> {
    config: QwenConfig,
    embeddings: Table,
    layers: Vec<Layer<T>>,
}

struct Layer<T> {
    attention_norm: Norm<T>,
    attention: SelfAttention<T>,
    mlp_norm: Norm<T>,
    mlp: SwiGlu<T>,
}

impl<T> Qwen<T> {
    /// The first `layers` layers.
    pub fn new(config: &QwenConfig, weights: &Weights<'_, '_, T>, layers: usize) -> Result<Self> {
        // Published files were saved from the model with its head; transformers 5 saves the bare one without a prefix.
        let prefixed = weights.at("model");
        let weights = if weights.contains("embed_tokens.weight") { weights } else { &prefixed };
        let embeddings = weights.table("embed_tokens.weight", [config.vocab_size, config.hidden_size])?;
        let layers = (0..layers).map(|index| Layer::new(config, &weights.at("layers").at(index)));
        Ok(Self { config: config.clone(), embeddings, layers: layers.collect::<Result<_>>()? })
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let Some(token) = tokens.iter().find(|&&token| token as usize >= self.config.vocab_size) else { return Ok(()) };
        Err(Error::InvalidJob(format!("the text encoder has no token {token}: use the tokenizer that belongs to it")))
    }
}

impl<T: Tensor> Qwen<T> {
    /// The last loaded layer's output for [checked](Self::check_tokens) tokens, `[tokens, hidden_size]`.
    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, tokens: &[u32]) -> Result<T> {
        let (backend, width) = (&rank.backend, self.config.hidden_size);
        let mut rows = vec![0.0; tokens.len() * width];
        for (&token, row) in tokens.iter().zip(rows.chunks_exact_mut(width)) {
            self.embeddings.read_row(token as usize, row)?;
        }
        let rotations = backend.upload(&self.rotations(tokens.len()), self.config.head_dim, Precision::Full)?;
        let context = Context { tokens: Tokens::whole(tokens.len()), rotations, causal: true };
        let mut stream = Stream::new(backend, backend.upload(&rows, width, Precision::Model)?, &context.tokens.packing);
        for layer in &self.layers {
            let output = layer.attention.forward(rank, &stream.read(&layer.attention_norm, None)?, &context)?;
            stream.add(Branch::plain(output));
            let output = layer.mlp.forward(rank, &stream.read(&layer.mlp_norm, None)?)?;
            stream.add(Branch::plain(output));
        }
        Ok(stream.finish()?)
    }

    fn rotations(&self, length: usize) -> Vec<f32> {
        let (size, theta) = (self.config.head_dim, self.config.theta());
        let rates: Vec<f32> = (0..size).step_by(2).map(|i| theta.powf(i as f32 / size as f32).recip()).collect();
        let angles = (0..length).flat_map(|position| rates.iter().map(move |rate| position as f32 * rate));
        angles.flat_map(|angle| [angle.cos(), angle.sin()]).collect()
    }
}

impl<T> Layer<T> {
    fn new(config: &QwenConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let QwenConfig { hidden_size: width, intermediate_size: inner, rms_norm_eps: eps, .. } = *config;
        let attention = AttentionSpec {
            width,
            heads: config.num_attention_heads,
            kv_heads: config.num_key_value_heads,
            head_size: config.head_dim,
            spread: false,
            qkv: ["q_proj", "k_proj", "v_proj"],
            qkv_bias: config.attention_bias,
            norms: Some(["q_norm", "k_norm"]),
            eps,
            pairs: RopePairs::Halves,
            out: "o_proj",
            out_bias: config.attention_bias,
        };
        Ok(Self {
            attention_norm: weights.rms_norm("input_layernorm", width, eps)?,
            attention: SelfAttention::new(&attention, &weights.at("self_attn"))?,
            mlp_norm: weights.rms_norm("post_attention_layernorm", width, eps)?,
            mlp: SwiGlu::new(["gate_proj", "up_proj", "down_proj"], width, inner, &weights.at("mlp"))?,
        })
    }
}
