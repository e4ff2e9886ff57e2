//! The Qwen3 decoder as a text encoder, after transformers' `Qwen3Model`.
//!
//! It is causal, so the padding that diffusers appends and then drops is never computed. The embedding table stays in
//! the mapped file: a prompt needs a few of its rows, and the device is spared the other 150,000.

use omni_backend::{Attention, Backend, Branch, Linear, Norm, Packing, Precision, QkNormRope, RopePairs};
use serde::Deserialize;

use crate::checkpoint::{Config, Stored, Weights, require};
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
        require(self.num_hidden_layers > 0, "`num_hidden_layers` must be positive")?;
        require(self.head_dim > 0 && self.head_dim.is_multiple_of(2), "`head_dim` must be even")?;
        require(heads > 0 && heads.is_multiple_of(kv_heads), "`num_key_value_heads` must divide `num_attention_heads`")
    }
}

pub(crate) struct Qwen<T> {
    config: QwenConfig,
    embeddings: Stored,
    layers: Vec<Layer<T>>,
}

struct Layer<T> {
    attention_norm: Norm<T>,
    qkv: Linear<T>,
    head_norms: T,
    out: Linear<T>,
    mlp_norm: Norm<T>,
    gate_up: T,
    down: Linear<T>,
}

impl<T> Qwen<T> {
    /// The first `layers` layers.
    pub fn new(config: &QwenConfig, weights: &Weights<'_, '_, T>, layers: usize) -> Result<Self> {
        // Published files were saved from the model with its head; transformers 5 saves the bare one without a prefix.
        let prefixed = weights.at("model");
        let weights = if weights.contains("embed_tokens.weight") { weights } else { &prefixed };
        let embeddings = weights.stored("embed_tokens.weight", &[config.vocab_size, config.hidden_size])?.clone();
        let layers = (0..layers).map(|index| Layer::new(config, &weights.at("layers").at(index)));
        Ok(Self { config: config.clone(), embeddings, layers: layers.collect::<Result<_>>()? })
    }

    /// The last loaded layer's output, `[tokens, hidden_size]`.
    pub fn forward<B: Backend<Tensor = T>>(&self, backend: &B, tokens: &[u32]) -> Result<T>
    where
        T: omni_backend::Tensor,
    {
        let QwenConfig {
            num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, rms_norm_eps: eps, ..
        } = self.config;
        let x = backend.upload(&self.look_up(tokens)?, self.config.hidden_size, Precision::Model)?;
        let rotations = &backend.upload(&self.rotations(tokens.len()), head_dim, Precision::Full)?;
        let packing = Packing::new([tokens.len()]);
        let mut stream = Stream::new(backend, x, &packing);
        for layer in &self.layers {
            let qkv = backend.linear(&stream.read(&layer.attention_norm, None)?, &layer.qkv)?;
            let weights = Some(&layer.head_norms);
            let rope = QkNormRope { heads, kv_heads, weights, eps, rotations, pairs: RopePairs::Halves };
            let qkv = backend.qk_norm_rope(qkv, &rope)?;
            let mixed = backend.attention(&Attention::over(&qkv, heads, head_dim, &packing, true))?;
            stream.add(Branch::plain(backend.linear(&mixed, &layer.out)?));

            let hidden = backend.swiglu(&stream.read(&layer.mlp_norm, None)?, &layer.gate_up)?;
            stream.add(Branch::plain(backend.linear(&hidden, &layer.down)?));
        }
        Ok(stream.finish()?)
    }

    fn look_up(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (table, width) = (self.embeddings.matrix(), self.config.hidden_size);
        let mut rows = vec![0.0; tokens.len() * width];
        for (&token, row) in tokens.iter().zip(rows.chunks_exact_mut(width)) {
            if token as usize >= self.config.vocab_size {
                let problem = format!("the text encoder has no token {token}: use the tokenizer that belongs to it");
                return Err(Error::InvalidJob(problem));
            }
            table.read_row(token as usize, row);
        }
        Ok(rows)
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
        let QwenConfig { hidden_size: width, intermediate_size: inner, head_dim, rms_norm_eps: eps, .. } = *config;
        let (queries, keys) = (config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim);
        let (attention, mlp, bias) = (weights.at("self_attn"), weights.at("mlp"), config.attention_bias);
        Ok(Self {
            attention_norm: weights.rms_norm("input_layernorm", width, eps)?,
            qkv: attention.merged(&[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)], width, bias)?,
            head_norms: attention.head_norms(["q_norm", "k_norm"], head_dim)?,
            out: attention.linear("o_proj", width, queries, bias)?,
            mlp_norm: weights.rms_norm("post_attention_layernorm", width, eps)?,
            gate_up: mlp.merged(&[("gate_proj", inner), ("up_proj", inner)], width, false)?.weight,
            down: mlp.linear("down_proj", width, inner, false)?,
        })
    }
}
