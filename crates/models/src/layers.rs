//! A transformer's sublayers, as a rank holds them. This is where tensor and sequence parallelism meet the weights,
//! so that no model has to know about either.
//!
//! Under tensor parallelism a rank reads only its own heads and hidden features from disk (Shoeybi et al.,
//! "Megatron-LM", 2019). Its last layer then gives a partial sum, and the ranks add theirs up.

use std::ops::Range;

use omni_backend::{Backend, Linear, Precision, RopePairs, Tensor};
use omni_parallel::{Heads, Qkv, Rank, Share, Source, Tokens, attend};

use crate::Result;
use crate::checkpoint::Weights;

/// An attention sublayer's tensors in a checkpoint, and its dimensions.
pub(crate) struct AttentionSpec<'a> {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Whether its tokens are [spread](Tokens::spread) over the ranks.
    pub spread: bool,
    pub qkv: [&'a str; 3],
    pub qkv_bias: bool,
    /// The norms of the queries and of the keys.
    pub norms: Option<[&'a str; 2]>,
    pub eps: f32,
    pub pairs: RopePairs,
    /// `None` for a stream that is attended to and then dropped.
    pub out: Option<&'a str>,
    pub out_bias: bool,
}

pub(crate) struct SelfAttention<T> {
    /// `None` on a rank that has no heads.
    qkv: Option<Qkv<T>>,
    /// `None` there too, and in a sublayer without an output.
    out: Option<Linear<T>>,
    has_output: bool,
}

impl<T> SelfAttention<T> {
    pub fn new(spec: &AttentionSpec<'_>, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let AttentionSpec { width, head_size, .. } = *spec;
        let heads = if spec.spread {
            Heads::spread(weights.topology, spec.heads, head_size)
        } else {
            Heads::whole(weights.topology, spec.heads, spec.kv_heads, head_size)
        };
        let has_output = spec.out.is_some();
        if heads.features().is_empty() {
            return Ok(Self { qkv: None, out: None, has_output });
        }
        let outputs = [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| heads * head_size);
        let slices = heads.weight_rows().flat_map(|rows| spec.qkv.into_iter().zip(outputs).zip(rows));
        let slices: Vec<_> = slices.map(|((name, outputs), rows)| (name, outputs, rows)).collect();
        let projection = weights.some_outputs(&slices, width, spec.qkv_bias)?;
        let norms = spec.norms.map(|names| weights.head_norms(names, head_size)).transpose()?;
        let out = spec.out.map(|name| weights.some_inputs(name, [width, outputs[0]], heads.features(), spec.out_bias));
        // Only sequences that are worth spreading are long enough to gain.
        let quantized = spec.spread && weights.quantize_attention;
        let qkv = Qkv { heads, projection, norms, eps: spec.eps, pairs: spec.pairs, quantized };
        Ok(Self { qkv: Some(qkv), out: out.transpose()?, has_output })
    }
}

impl<T: Tensor> SelfAttention<T> {
    /// The precision that it takes its input in.
    pub fn input(&self) -> Precision {
        self.qkv.as_ref().map_or(Precision::Model, |qkv| qkv.projection.weight.precision())
    }

    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T, context: &Context<T>) -> Result<T> {
        Ok(Self::jointly(rank, &[(self, x, context)])?.remove(0))
    }

    /// Attention over several streams as one sequence, each with its own weights. Gives the outputs that there are.
    pub fn jointly<B: Backend<Tensor = T>>(rank: &Rank<B>, streams: &[(&Self, &T, &Context<T>)]) -> Result<Vec<T>> {
        let sources = streams.iter().map(|&(layer, x, Context { tokens, rotations, .. })| {
            Some(Source { x, rotations, tokens, qkv: layer.qkv.as_ref()? })
        });
        let mixed = match sources.collect::<Option<Vec<_>>>() {
            Some(sources) => attend(rank, &sources, streams[0].2.causal)?,
            None => Vec::new(),
        };
        let wanted = streams.iter().enumerate().filter(|(_, (layer, ..))| layer.has_output);
        let outputs = wanted
            .map(|(index, (layer, x, _))| output(rank, layer.out.as_ref().map(|out| (mixed[index].clone(), out)), x));
        outputs.collect()
    }
}

/// What every attention layer of a forward pass needs to know about the tokens.
pub(crate) struct Context<T> {
    pub tokens: Tokens,
    /// Those of this rank's rows.
    pub rotations: T,
    pub causal: bool,
}

/// `down(silu(gate(x)) * up(x))`.
pub(crate) struct SwiGlu<T> {
    /// `None` on a rank that has no features.
    share: Option<(T, Linear<T>)>,
}

impl<T> SwiGlu<T> {
    pub fn new([gate, up, down]: [&str; 3], width: usize, inner: usize, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let own: Range<usize> = weights.topology.features(inner);
        if own.is_empty() {
            return Ok(Self { share: None });
        }
        let gate_up = weights.some_outputs(&[gate, up].map(|name| (name, inner, own.clone())), width, false)?.weight;
        Ok(Self { share: Some((gate_up, weights.some_inputs(down, [width, inner], own, false)?)) })
    }
}

impl<T: Tensor> SwiGlu<T> {
    /// The precision that it takes its input in.
    pub fn input(&self) -> Precision {
        self.share.as_ref().map_or(Precision::Model, |(gate_up, _)| gate_up.precision())
    }

    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T) -> Result<T> {
        let Some((gate_up, down)) = &self.share else { return output(rank, None, x) };
        output(rank, Some((rank.backend.swiglu(x, gate_up, down.weight.precision())?, down)), x)
    }
}

/// `down(gelu(up(x)))`, with biases.
pub(crate) struct GeluMlp<T> {
    /// `None` on a rank that has no features.
    share: Option<(Linear<T>, Linear<T>)>,
}

impl<T> GeluMlp<T> {
    pub fn new([up, down]: [&str; 2], width: usize, inner: usize, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let own: Range<usize> = weights.topology.features(inner);
        if own.is_empty() {
            return Ok(Self { share: None });
        }
        let up = weights.some_outputs(&[(up, inner, own.clone())], width, true)?;
        Ok(Self { share: Some((up, weights.some_inputs(down, [width, inner], own, true)?)) })
    }
}

impl<T: Tensor> GeluMlp<T> {
    /// The precision that it takes its input in.
    pub fn input(&self) -> Precision {
        self.share.as_ref().map_or(Precision::Model, |(up, _)| up.weight.precision())
    }

    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T) -> Result<T> {
        let Some((up, down)) = &self.share else { return output(rank, None, x) };
        output(rank, Some((rank.backend.gelu(x, up, down.weight.precision())?, down)), x)
    }
}

/// A layer that turns the timestep into shifts, scales and gates, each a vector as wide as the model.
pub(crate) struct ModulationSpec {
    pub name: String,
    pub vectors: usize,
    /// How many of the first vectors are needed.
    pub used: usize,
}

/// A model's modulation layers as one. Tensor parallelism deals out the vectors, which the ranks then gather.
pub(crate) struct Modulations<T> {
    width: usize,
    vectors: usize,
    /// This rank's vectors, a run of them in each.
    own: Vec<Linear<T>>,
}

/// Enough to fill a GPU, in a matrix that 32 bits can still index.
const VECTORS_PER_GEMM: usize = 48;

impl<T> Modulations<T> {
    pub fn new(layers: &[ModulationSpec], width: usize, inputs: usize, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let vectors = layers.iter().flat_map(|layer| {
            (0..layer.used).map(move |index| (&layer.name, layer.vectors * width, index * width..(index + 1) * width))
        });
        let vectors: Vec<_> = vectors.collect();
        let runs = vectors[weights.topology.tensor().share(vectors.len())].chunks(VECTORS_PER_GEMM);
        let own = runs.map(|run| weights.some_outputs(run, inputs, true)).collect::<Result<_>>()?;
        Ok(Self { width, vectors: vectors.len(), own })
    }
}

impl<T: Tensor> Modulations<T> {
    /// For each row of `x`, one row with all the vectors side by side.
    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T) -> Result<Vec<T>> {
        let (backend, group) = (&rank.backend, rank.topology.tensor());
        let count = group.share(self.vectors).len();
        let own = backend.blank(x.rows() * count, self.width, Precision::Model)?;
        for (layer, first) in self.own.iter().zip((0..).step_by(VECTORS_PER_GEMM * self.width)) {
            let run = backend.linear(x, layer)?;
            backend.copy(&[(own.reshape(count * self.width).slice_cols(first..first + run.cols()), run)])?;
        }
        let share =
            |row| Share { own: own.slice_rows(row * count..(row + 1) * count), total: self.vectors, rows_each: 1 };
        let gathered = rank.all_gather(group, &(0..x.rows()).map(share).collect::<Vec<_>>())?;
        Ok(gathered.iter().map(|vectors| vectors.reshape(self.vectors * self.width)).collect())
    }
}

/// A sublayer's output, shaped like `x`, to be added as a branch. `share` is this rank's features and its part of the last
/// layer, if it has any.
fn output<B: Backend>(
    rank: &Rank<B>,
    share: Option<(B::Tensor, &Linear<B::Tensor>)>,
    x: &B::Tensor,
) -> Result<B::Tensor> {
    let (backend, group) = (&rank.backend, rank.topology.tensor());
    let partial = match share {
        Some((features, last)) if group.size == 1 => return Ok(backend.product(&features, last)?),
        Some((features, last)) => backend.linear(&features, last)?,
        None => backend.upload(&vec![0.0; x.rows() * x.cols()], x.cols(), Precision::Model)?,
    };
    Ok(rank.all_reduce(group, partial)?)
}
