//! How a network asks for its weights.
//!
//! A network's constructor is generic over the tensor type, and runs twice. With `()` for tensors, it checks every
//! name and shape and lists what is to be loaded, before a byte is read. Once a backend has loaded that list, it runs
//! again and is handed the tensors in the same order.

use std::fmt::Display;
use std::ops::Range;

use omni_backend::{Linear, Norm, NormKind, Part, Precision, Weight, fp8};
use omni_parallel::Topology;

use super::Checkpoint;
use super::fp8::Exemptions;
use super::shards::{Shards, Table};
use crate::Result;

/// The weights of a checkpoint's three networks.
pub(crate) struct Components<'a, 's, T> {
    pub text_encoder: Weights<'a, 's, T>,
    pub transformer: Weights<'a, 's, T>,
    pub vae: Weights<'a, 's, T>,
}

impl<'a, 's, T> Components<'a, 's, T> {
    /// `supply` gives the tensor for each weight that is asked for.
    pub fn new(checkpoint: &'a Checkpoint, topology: Topology, supply: &'s dyn Fn(Weight<'a>) -> T) -> Self {
        let root = |shards| Weights {
            shards,
            prefix: String::new(),
            topology,
            quantize_attention: checkpoint.quantize_attention,
            fp8: checkpoint.fp8.as_ref(),
            quantizable: false,
            supply,
        };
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
    /// The rank that they are for.
    pub topology: Topology,
    /// Whether the user asks for attention in 8 bits.
    pub quantize_attention: bool,
    fp8: Option<&'a Exemptions>,
    quantizable: bool,
    supply: &'s dyn Fn(Weight<'a>) -> T,
}

impl<'a, T> Weights<'a, '_, T> {
    /// The tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// The same tensors, whose linear layers go into FP8 if the user asks for it and `quantizable` holds.
    pub fn quantizable(&self, quantizable: bool) -> Self {
        Self { prefix: self.prefix.clone(), quantizable, ..*self }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.shards.contains(&format!("{}{name}", self.prefix))
    }

    /// A matrix that stays in the file.
    pub fn table(&self, name: &str, shape: [usize; 2]) -> Result<Table> {
        self.shards.table(&format!("{}{name}", self.prefix), shape)
    }

    /// A tensor's rows, to rearrange and [`stack`](Self::stack).
    pub fn part(&self, name: &str, shape: &[usize]) -> Result<Part<'a>> {
        self.shards.matrix(&format!("{}{name}", self.prefix), shape)
    }

    /// One tensor on the device, made of the rows of `parts`.
    pub fn stack(&self, parts: impl IntoIterator<Item = Part<'a>>) -> T {
        (self.supply)(Weight::stack(parts.into_iter().collect()))
    }

    /// The weight of the linear `layers`, which is made of `parts`.
    fn linear_weight(&self, layers: impl Iterator<Item = impl Display>, parts: Vec<Part<'a>>) -> T {
        let (mut weight, names) = (Weight::stack(parts), layers.map(|name| format!("{}{name}", self.prefix)));
        let wanted = self.quantizable && self.fp8.is_some_and(|exemptions| !exemptions.cover(names));
        if wanted && weight.cols().is_multiple_of(fp8::ALIGNMENT) {
            weight.precision = Precision::Fp8;
        }
        (self.supply)(weight)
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
        let whole: Vec<_> = layers.iter().map(|(name, outputs)| (name, *outputs, 0..*outputs)).collect();
        self.some_outputs(&whole, inputs, bias)
    }

    /// Like [`merged`](Self::merged), of a range of each layer's outputs.
    pub fn some_outputs(
        &self,
        layers: &[(impl Display, usize, Range<usize>)],
        inputs: usize,
        bias: bool,
    ) -> Result<Linear<T>> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (name, outputs, rows) in layers {
            weights.push(self.at(name).part("weight", &[*outputs, inputs])?.slice_rows(rows.clone()));
            if bias {
                biases.push(self.at(name).part("bias", &[*outputs])?.column().slice_rows(rows.clone()));
            }
        }
        let weight = self.linear_weight(layers.iter().map(|(name, ..)| name), weights);
        Ok(Linear { weight, bias: bias.then(|| self.stack(biases)) })
    }

    /// A layer's term for a range of its inputs. The term for the first inputs has the bias.
    pub fn some_inputs(&self, name: &str, shape: [usize; 2], inputs: Range<usize>, bias: bool) -> Result<Linear<T>> {
        let (layer, bias) = (self.at(name), bias && inputs.start == 0);
        let weight = self.linear_weight([name].into_iter(), vec![layer.part("weight", &shape)?.slice_cols(inputs)]);
        Ok(Linear {
            weight,
            bias: bias.then(|| layer.part("bias", &shape[..1])).transpose()?.map(|bias| self.stack([bias.column()])),
        })
    }
}
