//! How a network asks for its weights.
//!
//! A network's constructor is generic over the tensor type, and runs twice. With `()` for tensors, it checks every
//! name and shape and lists what is to be loaded, before a byte is read. Once a backend has loaded that list, it runs
//! again and is handed the tensors in the same order.

use std::fmt::Display;

use omni_backend::{Linear, Norm, NormKind, Part, Weight};

use super::shards::Shards;
use super::{Checkpoint, Stored};
use crate::Result;

/// The weights of a checkpoint's three networks.
pub(crate) struct Components<'a, 's, T> {
    pub text_encoder: Weights<'a, 's, T>,
    pub transformer: Weights<'a, 's, T>,
    pub vae: Weights<'a, 's, T>,
}

impl<'a, 's, T> Components<'a, 's, T> {
    /// `supply` gives the tensor for each weight that is asked for.
    pub fn new(checkpoint: &'a Checkpoint, supply: &'s dyn Fn(Weight<'a>) -> T) -> Self {
        let root = |shards| Weights { shards, prefix: String::new(), supply };
        Self {
            text_encoder: root(&checkpoint.text_encoder),
            transformer: root(&checkpoint.transformer),
            vae: root(&checkpoint.vae),
        }
    }
}

/// The tensors under one prefix.
pub(crate) struct Weights<'a, 's, T> {
    shards: &'a Shards,
    prefix: String,
    supply: &'s dyn Fn(Weight<'a>) -> T,
}

impl<'a, T> Weights<'a, '_, T> {
    /// The tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { shards: self.shards, prefix: format!("{}{name}.", self.prefix), supply: self.supply }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.shards.contains(&format!("{}{name}", self.prefix))
    }

    /// A tensor that stays in the file.
    pub fn stored(&self, name: &str, shape: &[usize]) -> Result<&'a Stored> {
        self.shards.get(&format!("{}{name}", self.prefix), shape)
    }

    /// A tensor's rows, to rearrange and [`stack`](Self::stack).
    pub fn part(&self, name: &str, shape: &[usize]) -> Result<Part<'a>> {
        Ok(self.stored(name, shape)?.matrix())
    }

    /// One tensor on the device, made of the rows of `parts`.
    pub fn stack(&self, parts: impl IntoIterator<Item = Part<'a>>) -> T {
        (self.supply)(Weight::stack(parts.into_iter().collect()))
    }

    /// A vector, as one row.
    pub fn vector(&self, name: &str, len: usize) -> Result<T> {
        Ok(self.stack([self.part(name, &[len])?]))
    }

    pub fn rms_norm(&self, name: &str, width: usize, eps: f32) -> Result<Norm<T>> {
        Ok(Norm { kind: NormKind::Rms, weight: Some(self.at(name).vector("weight", width)?), eps })
    }

    /// The weights of the queries' norm and the keys', as the two rows of one tensor.
    pub fn head_norms(&self, names: [&str; 2], head_size: usize) -> Result<T> {
        let [q, k] = names.map(|name| self.at(name).part("weight", &[head_size]));
        Ok(self.stack([q?, k?]))
    }

    pub fn linear(&self, name: &str, outputs: usize, inputs: usize, bias: bool) -> Result<Linear<T>> {
        self.merged(&[(name, outputs)], inputs, bias)
    }

    /// Several linear layers of one input as a single layer, with their outputs side by side.
    pub fn merged(&self, layers: &[(impl Display, usize)], inputs: usize, bias: bool) -> Result<Linear<T>> {
        let weights = layers.iter().map(|(name, outputs)| self.at(name).part("weight", &[*outputs, inputs]));
        let weight = self.stack(weights.collect::<Result<Vec<_>>>()?);
        let biases = layers.iter().map(|(name, outputs)| Ok(self.at(name).part("bias", &[*outputs])?.column()));
        let bias = if bias { Some(self.stack(biases.collect::<Result<Vec<_>>>()?)) } else { None };
        Ok(Linear { weight, bias })
    }
}
