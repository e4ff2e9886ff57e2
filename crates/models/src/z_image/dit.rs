//! The single-stream DiT, after diffusers' `ZImageTransformer2DModel`.
//!
//! Image and caption each pass through a refiner of their own, and then through the main layers as one sequence,
//! `[image, caption]`. The caption's refiner does not see the timestep, so it runs once a job.

use omni_backend::{Backend, Linear, Norm, NormKind, Packing, Patches, Precision, Tensor};

use super::block::{Block, MODULATIONS};
use super::config::{DitConfig, PATCH, SEQUENCE_MULTIPLE};
use super::positions::{Positions, padding};
use crate::checkpoint::Weights;
use crate::family::Pass;
use crate::stream::Stream;
use crate::{Result, sampling};

/// The timestep enters as this many cosines and sines.
const FREQUENCIES: usize = 256;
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

/// One prompt at one size.
pub(crate) struct Condition<T> {
    /// The padded caption, refined.
    caption: T,
    /// Those of `[image, caption]`.
    rotations: T,
}

impl<T> Dit<T> {
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (dim, time, token) = (config.dim, config.time_width(), PATCH * PATCH * config.in_channels);
        let blocks = |name: &str, count: usize| -> Result<Vec<_>> {
            (0..count).map(|index| Block::new(config, &weights.at(name).at(index))).collect()
        };
        let pads =
            |name| -> Result<T> { Ok(weights.stack([weights.part(name, &[1, dim])?.repeated(SEQUENCE_MULTIPLE)])) };
        let (image_refiner, layers) =
            (blocks("noise_refiner", config.n_refiner_layers)?, blocks("layers", config.n_layers)?);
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
            caption_refiner: blocks("context_refiner", config.n_refiner_layers)?,
            image_in: weights.linear(&format!("all_x_embedder.{PATCH}-1"), dim, token, true)?,
            image_pads: pads("x_pad_token")?,
            image_refiner,
            layers,
            time_mlp: [
                weights.linear("t_embedder.mlp.0", TIME_HIDDEN, FREQUENCIES, true)?,
                weights.linear("t_embedder.mlp.2", time, TIME_HIDDEN, true)?,
            ],
            modulation: weights.merged(&modulations, time, true)?,
            final_scale: last.linear("adaLN_modulation.1", dim, time, true)?,
            image_out: last.linear("linear", token, dim, true)?,
        })
    }
}

impl<T: Tensor> Dit<T> {
    pub fn condition<B: Backend<Tensor = T>>(
        &self,
        backend: &B,
        embedding: &T,
        patches: Patches,
    ) -> Result<Condition<T>> {
        let normed = backend.norm(embedding, &self.caption_norm, None, &Packing::new([embedding.rows()]))?;
        let pads = self.caption_pads.slice_rows(0..padding(embedding.rows()));
        let caption = backend.concat(&[backend.linear(&normed, &self.caption_in)?, pads], Precision::Model)?;

        let rotations = self.positions.rotations(patches, caption.rows())?;
        let rotations = backend.upload(&rotations, self.config.head_size(), Precision::Full)?;
        let own_rotations = rotations.slice_rows(rotations.rows() - caption.rows()..rotations.rows());
        let packing = Packing::new([caption.rows()]);
        let mut stream = Stream::new(backend, caption, &packing);
        for block in &self.caption_refiner {
            block.forward(backend, &mut stream, &own_rotations, None)?;
        }
        Ok(Condition { caption: stream.finish()?, rotations })
    }

    /// Each pass's output, shaped like its latents.
    pub fn forward<B: Backend<Tensor = T>>(&self, backend: &B, passes: &[Pass<'_, T, Condition<T>>]) -> Result<Vec<T>> {
        let time = self.embed_time(backend, passes)?;
        let (modulation, width) = (backend.linear(&time, &self.modulation)?, MODULATIONS * self.config.dim);
        let mut modulations = (0..).step_by(width).map(|first| modulation.slice_cols(first..first + width));

        let images = Packing::new(passes.iter().map(|pass| pass.latents.rows().next_multiple_of(SEQUENCE_MULTIPLE)));
        let rotations = passes.iter().zip(images.sequences());
        let rotations: Vec<T> =
            rotations.map(|(pass, rows)| pass.condition.rotations.slice_rows(0..rows.len())).collect();
        let rotations = backend.concat(&rotations, Precision::Full)?;
        let mut stream = Stream::new(backend, self.embed_images(backend, passes)?, &images);
        for block in &self.image_refiner {
            block.forward(backend, &mut stream, &rotations, modulations.next())?;
        }
        let refined = stream.finish()?;

        let joint = Packing::new(passes.iter().map(|pass| pass.condition.rotations.rows()));
        let rotations: Vec<T> = passes.iter().map(|pass| pass.condition.rotations.clone()).collect();
        let rotations = backend.concat(&rotations, Precision::Full)?;
        let parts = passes.iter().zip(images.sequences());
        let parts: Vec<T> =
            parts.flat_map(|(pass, rows)| [refined.slice_rows(rows), pass.condition.caption.clone()]).collect();
        let mut stream = Stream::new(backend, backend.concat(&parts, Precision::Model)?, &joint);
        for block in &self.layers {
            block.forward(backend, &mut stream, &rotations, modulations.next())?;
        }

        let scale = backend.linear(&backend.silu(&time)?, &self.final_scale)?;
        let normed = stream.read(&Norm { kind: NormKind::Layer, weight: None, eps: 1e-6 }, Some(&scale))?;
        let output = backend.linear(&normed, &self.image_out)?;
        let outputs = passes.iter().zip(joint.sequences());
        Ok(outputs.map(|(pass, rows)| output.slice_rows(rows.start..rows.start + pass.latents.rows())).collect())
    }

    /// Every pass's patches and image pads, end to end.
    fn embed_images<B: Backend<Tensor = T>>(&self, backend: &B, passes: &[Pass<'_, T, Condition<T>>]) -> Result<T> {
        let latents: Vec<T> = passes.iter().map(|pass| pass.latents.clone()).collect();
        let embedded = backend.linear(&backend.concat(&latents, Precision::Model)?, &self.image_in)?;
        let padded: Vec<T> = Packing::new(latents.iter().map(T::rows))
            .sequences()
            .flat_map(|rows| [embedded.slice_rows(rows.clone()), self.image_pads.slice_rows(0..padding(rows.len()))])
            .collect();
        Ok(backend.concat(&padded, Precision::Model)?)
    }

    /// `[passes, time width]`.
    fn embed_time<B: Backend<Tensor = T>>(&self, backend: &B, passes: &[Pass<'_, T, Condition<T>>]) -> Result<T> {
        const HALF: usize = FREQUENCIES / 2;
        let mut waves = Vec::with_capacity(passes.len() * FREQUENCIES);
        for pass in passes {
            let time = sampling::time(pass.sigma) * self.config.t_scale;
            let angles: [f32; HALF] = std::array::from_fn(|i| time * (-10_000f32.ln() * i as f32 / HALF as f32).exp());
            waves.extend(angles.map(f32::cos).into_iter().chain(angles.map(f32::sin)));
        }
        let hidden = backend.linear(&backend.upload(&waves, FREQUENCIES, Precision::Model)?, &self.time_mlp[0])?;
        Ok(backend.linear(&backend.silu(&hidden)?, &self.time_mlp[1])?)
    }
}
