//! A Qwen decoder as a text encoder, after transformers' `Qwen3Model` and `Qwen2_5_VLTextModel`.
//!
//! The two differ in their attention's biases and norms, and in that the second may have a vision tower.
//!
//! The decoder is causal, so padding that diffusers appends and then drops is never computed. Pads that it keeps attend to
//! the real tokens only, and not even to themselves.

use std::iter;

use omni_backend::{Attention, Backend, Norm, Packing, Precision, RopePairs, Tensor};
use omni_parallel::Rank;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::positions::positions;
use super::table::TokenTable;
use super::vision::Vision;
use super::{PromptInput, VisionConfig, names};
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::family::{Conditioner, Rotations};
use crate::layers::{AttentionSpec, Context, FeedForward, Normed, Output, ResidualStream, SelfAttention};
use crate::weights::{Part, Weights};
use crate::{Error, Result};

/// `text_encoder/config.json`, as transformers 4 or 5 writes it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct QwenConfig {
    model_type: Kind,
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    layer_types: Option<Vec<String>>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
enum Kind {
    #[serde(rename = "qwen3")]
    Qwen3,
    #[serde(rename = "qwen2_5_vl", alias = "qwen2_5_vl_text")]
    Qwen25Vl,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    /// How many angles in a row M-RoPE deals to each of its three axes in turn.
    mrope_section: Option<Vec<usize>>,
}

/// The whole file. A vision-language model's may nest its text decoder's config, which then overrules the keys around it.
#[derive(Deserialize)]
struct Outer {
    model_type: Kind,
    text_config: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Config for Outer {
    const FIXED: &[(&str, &str)] = &[("transformers_weights", "null"), ("configuration_files", "null"), CAUSAL];
}

const CAUSAL: (&str, &str) = ("is_causal", "true");
const CLASSES: [&str; 5] =
    ["Qwen3Model", "Qwen3ForCausalLM", "Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLModel", "Qwen2_5_VLTextModel"];

/// A key that is absent has the value that transformers assumes.
impl QwenConfig {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        let (class, path) = (index.class("text_encoder", &CLASSES)?, folder.config_path(Component::TEXT_ENCODER));
        let Outer { model_type, text_config, others } = folder.config(Component::TEXT_ENCODER)?;
        if let Some(class) = class.filter(|class| class.starts_with("Qwen3") != (model_type == Kind::Qwen3)) {
            let problem = format!("`model_type` is not that of {class}, which model_index.json names; correct either");
            return Err(Error::file(&path, problem));
        }
        let (place, mut keys) = match text_config.filter(|_| model_type == Kind::Qwen25Vl) {
            Some(nested) => (format!("{} (in `text_config`)", path.display()).into(), nested),
            None => (path, others),
        };
        keys.insert("model_type".into(), json!(model_type));
        folder.interpret(&place, keys.into())
    }

    /// The encoder whose embedding is the hidden state `state`.
    pub fn into_part<B: Backend>(self, state: HiddenState) -> Part<B, dyn Conditioner<B>> {
        let layer = self.num_hidden_layers - usize::from(state == HiddenState::SecondToLast);
        self.part(vec![layer], None)
    }

    /// The encoder whose embedding is the outputs of some `layers`, side by side. They count from 1, in rising order.
    pub fn into_joined_part<B: Backend>(
        self,
        folder: &Folder,
        layers: &'static [usize],
    ) -> Result<Part<B, dyn Conditioner<B>>> {
        let last = layers[layers.len() - 1];
        require(self.num_hidden_layers >= last, &format!("`num_hidden_layers` must be at least {last}"))
            .map_err(|problem| Error::file(&folder.config_path(Component::TEXT_ENCODER), problem))?;
        Ok(self.part(layers.to_vec(), None))
    }

    /// The whole encoder, with a vision tower that it [suits](Self::check_suits).
    pub fn into_part_with<B: Backend>(self, vision: VisionConfig) -> Part<B, dyn Conditioner<B>> {
        let layer = self.num_hidden_layers;
        self.part(vec![layer], Some(vision))
    }

    fn part<B: Backend>(self, outputs: Vec<usize>, vision: Option<VisionConfig>) -> Part<B, dyn Conditioner<B>> {
        Part::new(Component::TEXT_ENCODER, move |weights| {
            Ok(Box::new(Qwen::new(weights, &self, &outputs, vision.as_ref())?) as Box<dyn Conditioner<B>>)
        })
        .with_aliases(names::qwen)
    }

    /// Refuses a decoder that cannot take the rows of this vision tower.
    pub fn check_suits(&self, vision: &VisionConfig) -> Verdict {
        require(vision.output_width() == self.hidden_size, "`out_hidden_size` must equal the text's `hidden_size`")?;
        let angles = self.mrope_section().iter().try_fold(0, |sum: usize, &count| sum.checked_add(count));
        require(angles == Some(self.head_size() / 2), "`mrope_section` must add up to half the size of a head")
    }

    fn mrope_section(&self) -> &[usize] {
        self.rope().and_then(|rope| rope.mrope_section.as_deref()).unwrap_or(&[16, 24, 24])
    }

    fn is_qwen3(&self) -> bool {
        self.model_type == Kind::Qwen3
    }

    /// The older `rope_scaling` overrules `rope_parameters`, unless it is empty.
    fn rope(&self) -> Option<&Rope> {
        self.rope_scaling.as_ref().filter(|&rope| *rope != Rope::default()).or(self.rope_parameters.as_ref())
    }

    fn theta(&self) -> f32 {
        let given = self.rope().and_then(|rope| rope.rope_theta).or(self.rope_theta);
        given.unwrap_or(if self.is_qwen3() { 1e4 } else { 1e6 })
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or_else(|| if self.is_qwen3() { 128 } else { self.hidden_size / self.num_attention_heads })
    }

    fn eps(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(if self.is_qwen3() { 1e-6 } else { 1e-5 })
    }
}

impl Config for QwenConfig {
    /// Keys for training, for generating text, for pictures as input, and for a sliding window that is not in use.
    /// Plain RoPE reads neither `max_position_embeddings` nor `partial_rotary_factor`.
    const INERT: &str = "architectures transformers_version dtype torch_dtype attn_implementation auto_map \
        attention_dropout initializer_range use_cache tie_word_embeddings bos_token_id eos_token_id pad_token_id \
        output_hidden_states output_attentions return_dict id2label label2id \
        vision_config image_token_id video_token_id vision_start_token_id vision_end_token_id vision_token_id \
        sliding_window max_window_layers max_position_embeddings partial_rotary_factor";
    const FIXED: &[(&str, &str)] =
        &[("hidden_act", r#""silu""#), ("use_sliding_window", "false"), ("per_layer_config", "null"), CAUSAL];

    fn check(&self) -> Verdict {
        let (heads, kv_heads) = (self.num_attention_heads, self.num_key_value_heads);
        let is_plain = |rope: &Rope| {
            matches!(rope.rope_type.as_deref().or(rope.r#type.as_deref()), None | Some("default" | "mrope"))
        };
        require(
            self.layer_types.iter().flatten().all(|kind| kind == "full_attention"),
            "`layer_types` must all be full_attention",
        )?;
        require(
            self.layer_types.as_ref().is_none_or(|kinds| kinds.len() == self.num_hidden_layers),
            "`layer_types` must have `num_hidden_layers` entries",
        )?;
        require(
            self.rope().is_none_or(is_plain),
            "the `rope_type` in `rope_scaling` or `rope_parameters` must be default",
        )?;
        require(self.theta() > 0.0, "`rope_theta` must be positive")?;
        let sizes = [self.num_hidden_layers, self.hidden_size, self.intermediate_size];
        require(!sizes.contains(&0), "`num_hidden_layers`, `hidden_size` and `intermediate_size` must be positive")?;
        require(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "`num_key_value_heads` must divide `num_attention_heads`",
        )?;
        require(self.head_size() > 0 && self.head_size().is_multiple_of(2), "`head_dim` must be even")
    }
}

/// Which hidden state is the embedding. What comes after it is never loaded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HiddenState {
    /// The output of the final norm.
    Last,
    /// The input of the last layer.
    SecondToLast,
}

struct Qwen<B: Backend> {
    config: QwenConfig,
    embeddings: TokenTable,
    layers: Vec<Layer<B>>,
    /// The embedding has the hidden state after so many layers, for each of these.
    outputs: Vec<usize>,
    /// `None` unless the decoder's last layer is among them.
    final_norm: Option<Norm<B::Tensor>>,
    vision: Option<Vision<B>>,
}

struct Layer<B: Backend> {
    attention_norm: Norm<B::Tensor>,
    attention: SelfAttention<B>,
    mlp_norm: Norm<B::Tensor>,
    mlp: FeedForward<B>,
}

impl<B: Backend> Qwen<B> {
    fn new(
        weights: &Weights<'_, B>,
        config: &QwenConfig,
        outputs: &[usize],
        vision: Option<&VisionConfig>,
    ) -> Result<Self> {
        let vision = vision.map(|vision| Vision::new(weights, vision)).transpose()?;
        // Published files were saved from the model with its head. transformers 5 saves a bare decoder without a
        // prefix, and may keep a text tower under a longer one.
        let prefixed = ["model", "model.language_model", "language_model"].map(|prefix| weights.at(prefix));
        let found = prefixed.iter().chain([weights]).find(|weights| weights.contains("embed_tokens.weight"));
        let (weights, count, width) = (found.unwrap_or(&prefixed[0]), outputs[outputs.len() - 1], config.hidden_size);
        let embeddings = TokenTable::new(weights, "embed_tokens.weight", [config.vocab_size, width])?;
        let layers = (0..count).map(|index| Layer::new(&weights.at("layers").encoder_layer(index), config));
        let layers = layers.collect::<Result<_>>()?;
        // Asking for a tensor of each later layer loads nothing, and tells a single file that the config has that layer.
        let later = (count..config.num_hidden_layers).map(|index| format!("layers.{index}.input_layernorm.weight"));
        later
            .take_while(|name| weights.contains(name))
            .try_for_each(|name| weights.stored(&name, &[width]).map(drop))?;
        let is_whole = count == config.num_hidden_layers;
        let final_norm = is_whole.then(|| weights.rms_norm("norm", width, config.eps())).transpose()?;
        Ok(Self { config: config.clone(), embeddings, layers, outputs: outputs.to_vec(), final_norm, vision })
    }

    /// The rows that enter the first layer: the table's for text, and the vision tower's for pictures.
    fn embed(&self, rank: &Rank<B>, inputs: &[&PromptInput]) -> Result<B::Tensor> {
        let (backend, mut parts) = (&rank.backend, Vec::new());
        let look_up = |tokens: &[u32]| self.embeddings.look_up(backend, tokens);
        for input in inputs {
            let mut done = 0;
            for (slot, picture) in input.slots.iter().zip(self.encode_pictures(rank, input)?) {
                parts.extend([look_up(&input.tokens[done..slot.start])?, picture]);
                done = slot.tokens().end;
            }
            parts.push(look_up(&input.tokens[done..])?);
        }
        Ok(backend.concat(&parts, Precision::Model)?)
    }

    fn rotations(&self, inputs: &[&PromptInput]) -> Rotations {
        let (head_size, theta) = (self.config.head_size(), self.config.theta());
        let rate = |i: usize| theta.powf(i as f32 / head_size as f32).recip();
        // Without pictures the axes are all alike, and `mrope_section` need not cover a head.
        let sections = self.config.mrope_section().iter().zip((0..3).cycle());
        let axes = sections.flat_map(|(&count, axis)| iter::repeat_n(axis, count)).chain(iter::repeat(0));
        let rates: Vec<(f32, usize)> = (0..head_size).step_by(2).map(rate).zip(axes).collect();
        let angles_at = |position: [usize; 3]| rates.iter().map(move |&(rate, axis)| position[axis] as f32 * rate);
        let angles = inputs.iter().flat_map(|input| positions(input)).flat_map(angles_at);
        Rotations { values: angles.flat_map(|angle| [angle.cos(), angle.sin()]).collect(), head_size }
    }
}

impl<B: Backend> Conditioner<B> for Qwen<B> {
    fn check(&self, input: &PromptInput) -> Result<()> {
        self.embeddings.check(&input.tokens)
    }

    fn encode_pictures(&self, rank: &Rank<B>, input: &PromptInput) -> Result<Vec<B::Tensor>> {
        let Some(vision) = &self.vision else { return Ok(Vec::new()) };
        input.slots.iter().map(|slot| vision.encode(rank, &slot.image)).collect()
    }

    fn encode(&self, rank: &Rank<B>, inputs: &[&PromptInput]) -> Result<B::Tensor> {
        let (x, masked) = (self.embed(rank, inputs)?, MaskedPads::of(inputs));
        let mut stream = ResidualStream::whole(&Context::single(rank, x.rows()), x, &self.rotations(inputs), true)?;
        stream.attend_within(&PromptInput::packed(inputs));
        let mut states = Vec::new();
        for (done, layer) in self.layers.iter().enumerate() {
            if self.outputs.contains(&done) {
                states.push(stream.values()?);
            }
            let output = layer.attend(&rank.backend, stream.normed(&layer.attention_norm, None), masked.as_ref())?;
            stream.add(output);
            let output = layer.mlp.forward(stream.normed(&layer.mlp_norm, None));
            stream.add(output);
        }
        states.push(match &self.final_norm {
            Some(norm) => stream.normed(norm, None).values()?,
            None => stream.values()?,
        });
        side_by_side(&rank.backend, &states)
    }
}

/// The sequences of an attention in which pads have queries and no keys. Among the keys, the pads between two prompts are
/// a sequence of their own, which has no queries.
struct MaskedPads {
    queries: Packing,
    keys: Packing,
}

impl MaskedPads {
    /// `None` if prompts are not padded.
    fn of(inputs: &[&PromptInput]) -> Option<Self> {
        let (mut queries, mut keys) = (Vec::new(), Vec::new());
        for input in inputs {
            let (length, real) = (input.tokens.len(), input.real_tokens?);
            queries.extend([length, 0]);
            keys.extend([real, length - real]);
        }
        let [queries, keys] =
            [queries, keys].map(|lengths| Packing::new(lengths.into_iter().take(2 * inputs.len() - 1)));
        Some(Self { queries, keys })
    }
}

/// Matrices of one shape, with each one's columns after the last one's.
fn side_by_side<B: Backend>(backend: &B, parts: &[B::Tensor]) -> Result<B::Tensor> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let columns = Packing::new(parts.iter().map(Tensor::cols));
    let joined = backend.empty(parts[0].rows(), columns.rows(), Precision::Model)?;
    let places = columns.sequences().map(|cols| joined.slice_cols(cols));
    backend.copy(&places.zip(parts.iter().cloned()).collect::<Vec<_>>())?;
    Ok(joined)
}

impl<B: Backend> Layer<B> {
    fn new(weights: &Weights<'_, B>, config: &QwenConfig) -> Result<Self> {
        let QwenConfig { hidden_size: width, intermediate_size: inner, .. } = *config;
        let (eps, is_qwen3) = (config.eps(), config.is_qwen3());
        let attention = AttentionSpec {
            width,
            heads: config.num_attention_heads,
            kv_heads: config.num_key_value_heads,
            head_size: config.head_size(),
            qkv: ["q_proj", "k_proj", "v_proj"],
            qkv_bias: !is_qwen3 || config.attention_bias,
            norms: is_qwen3.then_some(["q_norm", "k_norm"]),
            eps,
            pairs: RopePairs::Halves,
            out: Some("o_proj"),
            out_bias: is_qwen3 && config.attention_bias,
        };
        Ok(Self {
            attention_norm: weights.rms_norm("input_layernorm", width, eps)?,
            attention: SelfAttention::new(&weights.at("self_attn"), &attention)?,
            mlp_norm: weights.rms_norm("post_attention_layernorm", width, eps)?,
            mlp: FeedForward::swiglu(&weights.at("mlp"), ["gate_proj", "up_proj", "down_proj"], width, inner)?,
        })
    }

    fn attend(&self, backend: &B, input: Normed<'_, '_, B>, masked: Option<&MaskedPads>) -> Result<Output<B>> {
        let Some(MaskedPads { queries, keys }) = masked else { return self.attention.forward(input) };
        self.attention.forward_by(input, |op, _| {
            let [k, v] = [&op.k, &op.v].map(|x| x.slice_rows(0..keys.rows()));
            backend.attention(&Attention { k, v, queries, keys, ..op })
        })
    }
}
