//! The single-stream DiT, after diffusers' `ZImageTransformer2DModel`.
//!
//! Image and caption each pass through a refiner of their own, and then through the main layers as one sequence,
//! `[image, caption]`. The caption's refiner does not see the timestep, so it runs once a job.
//!
//! Under sequence parallelism, a rank holds its share of each padded image and of each padded caption.

use std::ops::Range;

use omni_backend::{Backend, Linear, Modulation, Norm, NormKind, Packing, Patches, Precision, Tensor};
use omni_parallel::{Rank, Share, Tokens};

use super::block::{Block, MODULATIONS};
use super::config::{DitConfig, PATCH, SEQUENCE_MULTIPLE};
use super::positions::Positions;
use crate::checkpoint::Weights;
use crate::family::Pass;
use crate::layers::Context;
use crate::stream::Stream;
use crate::timesteps::{WAVES, waves};
use crate::{Result, sampling};

/// The hidden width of the timestep's MLP.
const TIME_HIDDEN: usize = 1024;

pub(super) struct Dit<T> {
    config: DitConfig,
    positions: Positions,
    caption_norm: Norm<T>,
    caption_in: Linear<T>,
    caption_pads: T,
    caption_refiner: Vec<Block<T>>,
    image_in: Linear<T>,
    image_pads: T,
    image_refiner: Vec<Block<T>>,
    layers: Vec<Block<T>>,
    time_mlp: [Linear<T>; 2],
    /// The modulation layers of the image refiner and the main layers as one, since they all read the timestep alone.
    modulation: Linear<T>,
    final_scale: Linear<T>,
    image_out: Linear<T>,
}

/// This rank's share of one prompt at one size.
pub(crate) struct Condition<T> {
    /// The padded lengths of the whole image and the whole caption.
    lengths: [usize; 2],
    /// This rank's tokens of the padded image.
    image: Range<usize>,
    /// Its tokens of the padded caption, refined.
    caption: T,
    /// Those of `[image, caption]`.
    rotations: T,
}

impl<T> Dit<T> {
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (dim, time, token) = (config.dim, config.time_width(), PATCH * PATCH * config.in_channels);
        // The blocks that run at every step are those worth spreading and quantising.
        let blocks = |name: &str, count: usize, every_step| -> Result<Vec<_>> {
            let weights = weights.at(name).quantizable(every_step);
            (0..count).map(|index| Block::new(config, &weights.at(index), every_step)).collect()
        };
        let pads =
            |name| -> Result<T> { Ok(weights.stack([weights.part(name, &[1, dim])?.repeated(SEQUENCE_MULTIPLE)])) };
        let (image_refiner, layers) =
            (blocks("noise_refiner", config.n_refiner_layers, true)?, blocks("layers", config.n_layers, true)?);
        let modulations: Vec<_> = [("noise_refiner", image_refiner.len()), ("layers", layers.len())]
            .into_iter()
            .flat_map(|(name, count)| {
                (0..count).map(move |i| (format!("{name}.{i}.adaLN_modulation.0"), MODULATIONS * dim))
            })
            .collect();
        let last = weights.at(format!("all_final_layer.{PATCH}-1"));
        Ok(Self {
            config: config.clone(),
            positions: Positions::new(config),
            caption_norm: weights.rms_norm("cap_embedder.0", config.cap_feat_dim, config.norm_eps)?,
            caption_in: weights.linear("cap_embedder.1", dim, config.cap_feat_dim, true)?,
            caption_pads: pads("cap_pad_token")?,
            caption_refiner: blocks("context_refiner", config.n_refiner_layers, false)?,
            image_in: weights.linear(&format!("all_x_embedder.{PATCH}-1"), dim, token, true)?,
            image_pads: pads("x_pad_token")?,
            image_refiner,
            layers,
            time_mlp: [
                weights.linear("t_embedder.mlp.0", TIME_HIDDEN, WAVES, true)?,
                weights.linear("t_embedder.mlp.2", time, TIME_HIDDEN, true)?,
            ],
            modulation: weights.merged(&modulations, time, true)?,
            final_scale: last.linear("adaLN_modulation.1", dim, time, true)?,
            image_out: last.linear("linear", token, dim, true)?,
        })
    }

    pub fn check_caption(&self, length: usize) -> Result<()> {
        self.positions.check_caption(length)
    }
}

impl<T: Tensor> Dit<T> {
    pub fn condition<B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        embedding: &T,
        patches: Patches,
    ) -> Result<Condition<T>> {
        self.check_caption(embedding.rows())?;
        let backend = &rank.backend;
        let upload = |rotations: &[f32]| backend.upload(rotations, self.config.head_size(), Precision::Full);
        let lengths @ [_, length] =
            [patches.count(), embedding.rows()].map(|real| real.next_multiple_of(SEQUENCE_MULTIPLE));

        let normed =
            backend.norm(embedding, &self.caption_norm, None, &Packing::new([embedding.rows()]), Precision::Model)?;
        let pads = self.caption_pads.slice_rows(0..length - embedding.rows());
        let padded = backend.concat(&[backend.linear(&normed, &self.caption_in)?, pads], Precision::Model)?;
        let rotations = upload(&self.positions.caption(0..length))?;
        let context = Context { tokens: Tokens::whole(length), rotations, causal: false };
        let mut stream = Stream::new(backend, padded, &context.tokens.packing);
        for block in &self.caption_refiner {
            block.forward(rank, &mut stream, &context, None)?;
        }

        let [image, caption] = lengths.map(|length| rank.topology.sequence().share(length));
        let mut rotations = self.positions.image(image.clone(), patches, length);
        rotations.extend(self.positions.caption(caption.clone()));
        Ok(Condition { lengths, image, caption: stream.finish()?.slice_rows(caption), rotations: upload(&rotations)? })
    }

    /// Each pass's output, shaped like its latents.
    pub fn forward<B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        passes: &[Pass<'_, T, Condition<T>>],
        timesteps: &T,
    ) -> Result<Vec<T>> {
        let (backend, conditions) = (&rank.backend, || passes.iter().map(|pass| pass.condition));
        let width = MODULATIONS * self.config.dim;
        let mut modulations = (0..).step_by(width).map(|first| timesteps.slice_cols(first..first + width));
        let context = |tokens, rotations: Vec<T>| -> Result<_> {
            Ok(Context { tokens, rotations: backend.concat(&rotations, Precision::Full)?, causal: false })
        };

        let images = context(
            Tokens::spread(rank.topology, conditions().map(|own| [own.lengths[0]])),
            conditions().map(|own| own.rotations.slice_rows(0..own.image.len())).collect(),
        )?;
        let mut stream = Stream::new(backend, self.embed_images(backend, passes)?, &images.tokens.packing);
        for block in &self.image_refiner {
            block.forward(rank, &mut stream, &images, modulations.next())?;
        }
        let refined = stream.finish()?;

        let joint = context(
            Tokens::spread(rank.topology, conditions().map(|own| own.lengths)),
            conditions().map(|own| own.rotations.clone()).collect(),
        )?;
        let parts = conditions().zip(images.tokens.packing.sequences());
        let parts: Vec<T> = parts.flat_map(|(own, rows)| [refined.slice_rows(rows), own.caption.clone()]).collect();
        let mut stream = Stream::new(backend, backend.concat(&parts, Precision::Model)?, &joint.tokens.packing);
        for block in &self.layers {
            block.forward(rank, &mut stream, &joint, modulations.next())?;
        }

        let scale = timesteps.slice_cols(timesteps.cols() - self.config.dim..timesteps.cols());
        let norm = Norm { kind: NormKind::Layer, weight: None, eps: 1e-6 };
        let normed = stream.read(&norm, Some(&Modulation { scale, shift: None }), Precision::Model)?;
        let output = backend.linear(&normed, &self.image_out)?;
        let share = |(own, rows): (&Condition<T>, Range<usize>)| Share {
            own: output.slice_rows(rows.start..rows.start + own.image.len()),
            total: own.lengths[0],
            rows_each: 1,
        };
        let shares: Vec<_> = conditions().zip(joint.tokens.packing.sequences()).map(share).collect();
        let padded = rank.all_gather(rank.topology.sequence(), &shares)?;
        Ok(padded.iter().zip(passes).map(|(output, pass)| output.slice_rows(0..pass.latents.rows())).collect())
    }

    /// This rank's patches and image pads of every pass, end to end.
    fn embed_images<B: Backend<Tensor = T>>(&self, backend: &B, passes: &[Pass<'_, T, Condition<T>>]) -> Result<T> {
        let own_patches = |&Pass { latents, condition }: &Pass<'_, T, Condition<T>>| {
            latents.slice_rows(condition.image.start.min(latents.rows())..condition.image.end.min(latents.rows()))
        };
        let patches: Vec<T> = passes.iter().map(own_patches).collect();
        let embedded = backend.linear(&backend.concat(&patches, Precision::Model)?, &self.image_in)?;
        let mut padded = Vec::new();
        for (rows, pass) in Packing::new(patches.iter().map(T::rows)).sequences().zip(passes) {
            let pads = self.image_pads.slice_rows(0..pass.condition.image.len() - rows.len());
            padded.extend([embedded.slice_rows(rows), pads]);
        }
        Ok(backend.concat(&padded, Precision::Model)?)
    }

    /// For each of `sigmas`, a row with every block's modulation and then the final scale.
    pub fn timesteps<B: Backend<Tensor = T>>(&self, backend: &B, sigmas: &[f32]) -> Result<Vec<T>> {
        let waves = waves(backend, sigmas, |sigma, rate| sampling::time(sigma) * self.config.t_scale * rate)?;
        let time = backend.linear(&backend.silu(&backend.linear(&waves, &self.time_mlp[0])?)?, &self.time_mlp[1])?;
        let blocks = backend.linear(&time, &self.modulation)?;
        let scale = backend.linear(&backend.silu(&time)?, &self.final_scale)?;
        let all = backend.blank(sigmas.len(), blocks.cols() + scale.cols(), Precision::Model)?;
        let places = [0..blocks.cols(), blocks.cols()..all.cols()].map(|cols| all.slice_cols(cols));
        backend.copy(&places.into_iter().zip([blocks, scale]).collect::<Vec<_>>())?;
        Ok((0..sigmas.len()).map(|row| all.slice_rows(row..row + 1)).collect())
    }
}
