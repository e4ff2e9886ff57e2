//! T5 v1.1's encoder, after transformers' `T5EncoderModel` (Raffel et al., "Exploring the Limits of Transfer Learning", 2020).
//!
//! FLUX.1 runs it without a mask, so a prompt's pads are tokens like any other. Tokens have no positions: each score
//! gets a learned bias by how far its key lies from its query.

use omni_backend::{Backend, Norm, Precision, RopePairs, Tensor};
use omni_parallel::Rank;
use serde::Deserialize;

use super::table::TokenTable;
use super::{PromptInput, names};
use crate::Result;
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::family::Conditioner;
use crate::layers::{AttentionSpec, Context, ResidualStream, SelfAttention, UnfusedFeedForward};
use crate::weights::{Part, Weights};

/// `text_encoder_2/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct T5Config {
    vocab_size: usize,
    pub d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_layers: usize,
    num_heads: usize,
    relative_attention_num_buckets: u16,
    relative_attention_max_distance: usize,
    layer_norm_epsilon: f32,
    feed_forward_proj: String,
}

/// What transformers assumes.
impl Default for T5Config {
    fn default() -> Self {
        Self {
            vocab_size: 32_128,
            d_model: 512,
            d_kv: 64,
            d_ff: 2048,
            num_layers: 6,
            num_heads: 8,
            relative_attention_num_buckets: 32,
            relative_attention_max_distance: 128,
            layer_norm_epsilon: 1e-6,
            feed_forward_proj: "relu".into(),
        }
    }
}

impl Config for T5Config {
    /// Keys for training, for the decoder and for generating text.
    const INERT: &str = "architectures transformers_version dtype torch_dtype attn_implementation auto_map \
        dropout_rate classifier_dropout initializer_factor gradient_checkpointing is_encoder_decoder num_decoder_layers \
        decoder_start_token_id bos_token_id eos_token_id pad_token_id tie_word_embeddings scale_decoder_outputs \
        use_cache output_past n_positions task_specific_params output_hidden_states output_attentions return_dict";
    const FIXED: &[(&str, &str)] = &[
        ("model_type", r#""t5""#),
        ("dense_act_fn", r#""gelu_new""#),
        ("is_gated_act", "true"),
        ("is_decoder", "false"),
        ("transformers_weights", "null"),
    ];

    fn check(&self) -> Verdict {
        require(self.feed_forward_proj == "gated-gelu", "`feed_forward_proj` must be gated-gelu")?;
        let sizes = [self.d_model, self.d_kv, self.d_ff, self.num_layers, self.num_heads];
        require(!sizes.contains(&0), "`d_model`, `d_kv`, `d_ff`, `num_layers` and `num_heads` must be positive")?;
        let exact = usize::from(self.relative_attention_num_buckets / 4);
        require(exact > 0, "`relative_attention_num_buckets` must be at least 4")?;
        require(
            self.relative_attention_max_distance > exact,
            "`relative_attention_max_distance` must exceed a quarter of `relative_attention_num_buckets`",
        )
    }
}

impl T5Config {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        index.class(Component::TEXT_ENCODER_2.folder, &["T5EncoderModel"])?;
        folder.config(Component::TEXT_ENCODER_2)
    }

    pub fn into_part<B: Backend>(self) -> Part<B, dyn Conditioner<B>> {
        Part::new(Component::TEXT_ENCODER_2, move |weights| {
            Ok(Box::new(T5::new(weights, &self)?) as Box<dyn Conditioner<B>>)
        })
        .with_aliases(names::t5)
    }

    /// The row of the bias's table for a key that lies `offset` after its query. Each direction has half the rows. Of
    /// those, half are for one distance each, and the rest for ranges that grow geometrically.
    fn bucket(&self, offset: isize) -> u32 {
        let (half, distance) = (usize::from(self.relative_attention_num_buckets / 2), offset.unsigned_abs());
        let exact = half / 2;
        // The types are transformers', since distances such as 16 lie exactly between two ranges.
        let span = (self.relative_attention_max_distance as f64 / exact as f64).ln() as f32;
        let beyond = (distance as f32 / exact as f32).ln() / span * (half - exact) as f32;
        let within_half = if distance < exact { distance } else { (exact + beyond as usize).min(half - 1) };
        (usize::from(offset > 0) * half + within_half) as u32
    }
}

struct T5<B: Backend> {
    config: T5Config,
    embeddings: TokenTable,
    /// A row for each [bucket](T5Config::bucket), with a value for each head. The first layer's serves them all.
    biases: TokenTable,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B::Tensor>,
}

struct Layer<B: Backend> {
    attention_norm: Norm<B::Tensor>,
    attention: SelfAttention<B>,
    mlp_norm: Norm<B::Tensor>,
    mlp: UnfusedFeedForward<B>,
}

impl<B: Backend> T5<B> {
    fn new(weights: &Weights<'_, B>, config: &T5Config) -> Result<Self> {
        // The two names are tied to one tensor, and a file may have either.
        let names = ["shared.weight", "encoder.embed_tokens.weight"];
        let name = names.into_iter().find(|name| weights.contains(name)).unwrap_or(names[0]);
        let embeddings = TokenTable::new(weights, name, [config.vocab_size, config.d_model])?;
        let (blocks, buckets) = (weights.at("encoder.block"), config.relative_attention_num_buckets.into());
        let name = "0.layer.0.SelfAttention.relative_attention_bias.weight";
        let layers = (0..config.num_layers).map(|index| Layer::new(&blocks.encoder_layer(index), config));
        Ok(Self {
            config: config.clone(),
            embeddings,
            biases: TokenTable::new(&blocks, name, [buckets, config.num_heads])?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: weights.rms_norm("encoder.final_layer_norm", config.d_model, config.layer_norm_epsilon)?,
        })
    }

    /// The bias of all heads among up to so many `tokens`, as [`Backend::biased_attention`] takes it.
    fn bias(&self, backend: &B, tokens: usize) -> Result<B::Tensor> {
        let (reach, heads) = (self.config.relative_attention_max_distance.min(tokens) as isize, self.config.num_heads);
        let buckets: Vec<_> = (-reach..=reach).map(|offset| self.config.bucket(offset)).collect();
        let by_offset = self.biases.read(&buckets)?;
        let by_head: Vec<_> = (0..heads).flat_map(|head| by_offset[head..].iter().step_by(heads).copied()).collect();
        Ok(backend.upload(&by_head, buckets.len(), Precision::Full)?)
    }
}

impl<B: Backend> Conditioner<B> for T5<B> {
    fn check(&self, input: &PromptInput) -> Result<()> {
        self.embeddings.check(&input.tokens)
    }

    fn encode(&self, rank: &Rank<B>, inputs: &[&PromptInput]) -> Result<B::Tensor> {
        let (backend, tokens): (_, Vec<_>) = (&rank.backend, inputs.iter().map(|input| &input.tokens[..]).collect());
        let longest = tokens.iter().map(|own| own.len()).fold(0, usize::max);
        let (x, bias) = (self.embeddings.look_up(backend, &tokens.concat())?, self.bias(backend, longest)?);
        let mut stream = ResidualStream::unrotated(Context::single(rank, x.rows()), x, false);
        stream.attend_within(&PromptInput::packed(inputs));
        for layer in &self.layers {
            let input = stream.normed(&layer.attention_norm, None);
            let output = layer
                .attention
                .forward_by(input, |op, heads| backend.biased_attention(&op, &bias.slice_rows(heads)))?;
            stream.add(output);
            let output = layer.mlp.forward(stream.normed(&layer.mlp_norm, None));
            stream.add(output);
        }
        stream.normed(&self.final_norm, None).values()
    }
}

impl<B: Backend> Layer<B> {
    fn new(weights: &Weights<'_, B>, config: &T5Config) -> Result<Self> {
        let T5Config { d_model: width, num_heads: heads, layer_norm_epsilon: eps, .. } = *config;
        let attention = AttentionSpec {
            width,
            heads,
            kv_heads: heads,
            head_size: config.d_kv,
            qkv: ["q", "k", "v"],
            qkv_bias: false,
            norms: None,
            eps,
            pairs: RopePairs::Halves,
            out: Some("o"),
            out_bias: false,
        };
        let mlp = weights.at("layer.1.DenseReluDense");
        Ok(Self {
            attention_norm: weights.rms_norm("layer.0.layer_norm", width, eps)?,
            attention: SelfAttention::new(&weights.at("layer.0.SelfAttention"), &attention)?,
            mlp_norm: weights.rms_norm("layer.1.layer_norm", width, eps)?,
            mlp: UnfusedFeedForward::new(&mlp, B::gated_gelu, (&["wi_0", "wi_1"], "wo"), [width, config.d_ff], false)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The distances are where transformers' `_relative_position_bucket` changes.
    #[test]
    fn each_bucket_starts_at_its_published_distance() {
        let config = T5Config::default();
        let starts: Vec<_> = (1..1024).filter(|&d| config.bucket(-d) != config.bucket(1 - d)).collect();
        assert_eq!(starts, [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]);
        assert!((1..1024).all(|distance| config.bucket(distance) == 16 + config.bucket(-distance)));
    }
}
