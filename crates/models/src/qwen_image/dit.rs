//! The dual-stream DiT, after diffusers' `QwenImageTransformer2DModel`.
//!
//! Under sequence parallelism, a rank holds its share of each image and of each text.

use std::ops::Range;

use omni_backend::{Backend, Linear, Norm, Packing, Part, Patches, Precision, Tensor};
use omni_parallel::{Rank, Share, Tokens};

use super::block::{Block, Lane, MODULATIONS};
use super::config::{DitConfig, EPS, PATCH};
use super::positions::Positions;
use crate::checkpoint::Weights;
use crate::family::Pass;
use crate::layers::{Context, ModulationSpec, Modulations};
use crate::timesteps::{WAVES, waves};
use crate::{Result, sampling};

/// The modulation of a norm that no gate follows: a shift and a scale.
const UNGATED: usize = 2;

pub(super) struct Dit<T> {
    config: DitConfig,
    positions: Positions,
    text_norm: Norm<T>,
    text_in: Linear<T>,
    image_in: Linear<T>,
    blocks: Vec<Block<T>>,
    time_mlp: [Linear<T>; 2],
    modulations: Modulations<T>,
    image_out: Linear<T>,
}

/// This rank's share of one prompt at one size.
pub(crate) struct Condition<T> {
    image: Segment<T>,
    text: Segment<T>,
    /// This rank's tokens of the text stream, as they enter the first block.
    embedded: T,
}

/// One sequence's tokens in one stream.
struct Segment<T> {
    length: usize,
    /// Those that this rank holds.
    own: Range<usize>,
    rotations: T,
}

/// The modulation vectors of the image stream, with those of the output layer, and of the text stream.
pub(super) fn modulation_vectors(config: &DitConfig) -> [usize; 2] {
    [config.num_layers, config.num_layers - 1].map(|whole_blocks| whole_blocks * MODULATIONS + UNGATED)
}

impl<T> Dit<T> {
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (width, layers) = (config.width(), config.num_layers);
        let is_last = |index| index + 1 == layers;
        let blocks =
            (0..layers).map(|index| Block::new(config, &weights.at("transformer_blocks").at(index), is_last(index)));
        let blocks = blocks.collect::<Result<_>>()?;

        let in_block = |index, stream, used| ModulationSpec {
            name: format!("transformer_blocks.{index}.{stream}_mod.1"),
            vectors: MODULATIONS,
            used,
        };
        let mut modulations: Vec<_> = (0..layers).map(|index| in_block(index, "img", MODULATIONS)).collect();
        modulations.push(ModulationSpec { name: "norm_out.linear".into(), vectors: UNGATED, used: UNGATED });
        modulations.extend(
            (0..layers).map(|index| in_block(index, "txt", if is_last(index) { UNGATED } else { MODULATIONS })),
        );

        let time = weights.at("time_text_embed.timestep_embedder");
        Ok(Self {
            config: config.clone(),
            positions: Positions::new(config),
            text_norm: weights.rms_norm("txt_norm", config.joint_attention_dim, EPS)?,
            text_in: weights.linear("txt_in", width, config.joint_attention_dim, true)?,
            image_in: image_in(config, &weights.at("img_in"))?,
            blocks,
            time_mlp: [time.linear("linear_1", width, WAVES, true)?, time.linear("linear_2", width, width, true)?],
            modulations: Modulations::new(&modulations, width, width, weights)?,
            image_out: image_out(config, &weights.at("proj_out"))?,
        })
    }
}

/// The checkpoint's tokens have the channel slowest and ours fastest, so the layer's inputs are put in our order.
fn image_in<T>(config: &DitConfig, weights: &Weights<'_, '_, T>) -> Result<Linear<T>> {
    let weight = weights.part("weight", &[config.width(), config.in_channels])?.channels_last(PATCH * PATCH);
    let bias = weights.part("bias", &[config.width()])?.column();
    Ok(Linear { weight: weights.stack([weight]), bias: Some(weights.stack([bias])) })
}

/// And so are this layer's outputs.
fn image_out<'a, T>(config: &DitConfig, weights: &Weights<'a, '_, T>) -> Result<Linear<T>> {
    let (pixels, token) = (PATCH * PATCH, config.in_channels);
    let reordered = |part: Part<'a>| {
        let rows = (0..pixels).flat_map(|pixel| (pixel..token).step_by(pixels));
        weights.stack(rows.map(|row| part.slice_rows(row..row + 1)))
    };
    let (weight, bias) = (weights.part("weight", &[token, config.width()])?, weights.part("bias", &[token])?.column());
    Ok(Linear { weight: reordered(weight), bias: Some(reordered(bias)) })
}

impl<T: Tensor> Dit<T> {
    pub fn condition<B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        embedding: &T,
        patches: Patches,
    ) -> Result<Condition<T>> {
        let backend = &rank.backend;
        let segment = |length, rotations: fn(&Positions, Range<usize>, Patches) -> Vec<f32>| -> Result<_> {
            let own = rank.topology.sequence().share(length);
            let rotations = rotations(&self.positions, own.clone(), patches);
            Ok(Segment {
                length,
                own,
                rotations: backend.upload(&rotations, self.config.attention_head_dim, Precision::Full)?,
            })
        };
        let (image, text) = (segment(patches.count(), Positions::image)?, segment(embedding.rows(), Positions::text)?);
        let own = embedding.slice_rows(text.own.clone());
        let normed = backend.norm(&own, &self.text_norm, None, &Packing::new([own.rows()]), Precision::Model)?;
        Ok(Condition { image, text, embedded: backend.linear(&normed, &self.text_in)? })
    }

    /// For each of `sigmas`, a row with the [vectors](modulation_vectors) of both streams.
    pub fn timesteps<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, sigmas: &[f32]) -> Result<Vec<T>> {
        let backend = &rank.backend;
        let mut x = waves(backend, sigmas, |sigma, rate| sampling::level(sigma) * rate * 1000.0)?;
        for layer in &self.time_mlp {
            x = backend.silu(&backend.linear(&x, layer)?)?;
        }
        self.modulations.forward(rank, &x)
    }

    /// Each pass's output, shaped like its latents.
    pub fn forward<B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        passes: &[Pass<'_, T, Condition<T>>],
        timesteps: &T,
    ) -> Result<Vec<T>> {
        let (backend, conditions) = (&rank.backend, || passes.iter().map(|pass| pass.condition));
        let context = |segment: fn(&Condition<T>) -> &Segment<T>| -> Result<_> {
            let tokens = Tokens::spread(rank.topology, conditions().map(|own| [segment(own).length]));
            let rotations: Vec<T> = conditions().map(|own| segment(own).rotations.clone()).collect();
            Ok(Context { tokens, rotations: backend.concat(&rotations, Precision::Full)?, causal: false })
        };
        let (images, texts) = (context(|own| &own.image)?, context(|own| &own.text)?);

        let patches: Vec<T> =
            passes.iter().map(|pass| pass.latents.slice_rows(pass.condition.image.own.clone())).collect();
        let x = backend.linear(&backend.concat(&patches, Precision::Model)?, &self.image_in)?;
        let middle = modulation_vectors(&self.config)[0] * self.config.width();
        let mut image = Lane::new(backend, x, &images, timesteps.slice_cols(0..middle));
        let x = backend.concat(&conditions().map(|own| own.embedded.clone()).collect::<Vec<_>>(), Precision::Model)?;
        let mut text = Lane::new(backend, x, &texts, timesteps.slice_cols(middle..timesteps.cols()));
        for block in &self.blocks {
            block.forward(rank, &mut image, &mut text)?;
        }

        let output = backend.linear(&image.finish()?, &self.image_out)?;
        let shares = conditions().zip(images.tokens.packing.sequences());
        let shares =
            shares.map(|(own, rows)| Share { own: output.slice_rows(rows), total: own.image.length, rows_each: 1 });
        Ok(rank.all_gather(rank.topology.sequence(), &shares.collect::<Vec<_>>())?)
    }
}
