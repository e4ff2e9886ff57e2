//! How a network asks for its weights.
//!
//! A network's constructor runs twice. On a [`DryRun`], it checks every name and shape and lists what is to be loaded,
//! before a byte is read. Once a real backend has loaded that list, it runs again and is handed the tensors in order.

mod exemptions;
mod placed;
mod policy;
mod targets;

use std::cell::RefCell;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::rc::Rc;

use omni_backend::{Backend, DryRun, DryTensor, Norm, NormKind, Packing, StoredRows, Weight};

pub(crate) use self::placed::{Listed, Placed, Streamable};
pub(crate) use self::policy::{Policy, Role};
pub(crate) use self::targets::{Columns, Origin, ProjectionTarget, Targets, VectorTarget};
use crate::Result;
use crate::checkpoint::{Alias, Aliases, Checkpoint, Component, Table, TensorSource};
use crate::streaming::UseLog;

type Constructor<B, N> = dyn Fn(&Weights<'_, B>) -> Result<Box<N>> + Send + Sync;

/// One of a family's networks, not yet loaded. Each part has memory of its own, and needs no other to be loaded.
pub(crate) struct Part<B: Backend, N: ?Sized> {
    /// Where its weights are.
    pub component: Component,
    /// What single files call its modules and tensors.
    pub aliases: Aliases,
    constructor: Box<Constructor<B, N>>,
}

/// A network, with all that an adapter could change in it.
pub(crate) struct Built<T, N: ?Sized> {
    pub network: Box<N>,
    pub targets: Targets,
    /// The tensor of each of the targets' vectors.
    pub vectors: Vec<T>,
}

impl<B: Backend, N: ?Sized> Part<B, N> {
    /// `constructor` must ask for the same weights in the same order every time.
    pub fn new(
        component: Component,
        constructor: impl Fn(&Weights<'_, B>) -> Result<Box<N>> + Send + Sync + 'static,
    ) -> Self {
        Self { component, aliases: Alias::whole, constructor: Box::new(constructor) }
    }

    /// For a network whose single files do not use diffusers' names.
    pub fn with_aliases(self, aliases: Aliases) -> Self {
        Self { aliases, ..self }
    }

    /// Where its weights are, and what single files call them.
    pub fn naming(&self) -> (Component, Aliases) {
        (self.component, self.aliases)
    }

    /// Builds the network from `tensors`, which are the weights that [`survey`](Part::survey) listed.
    pub fn assemble(
        &self,
        checkpoint: &Checkpoint,
        policy: &Rc<Policy>,
        tensors: Vec<Placed<B::Tensor>>,
    ) -> Result<Built<B::Tensor, N>> {
        let tensors = RefCell::new(tensors.into_iter());
        let next = move |_, _| tensors.borrow_mut().next().expect("a network asks for the same weights each time");
        self.construct(checkpoint, policy, Rc::new(next))
    }

    fn construct<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        policy: &Rc<Policy>,
        supply: Supply<'a, B>,
    ) -> Result<Built<B::Tensor, N>> {
        let (source, policy) = (checkpoint.source(self.component), policy.clone());
        let weights =
            Weights { source, prefix: String::new(), role: Role::Auxiliary, policy, supply, noted: Rc::default() };
        let network = (self.constructor)(&weights)?;
        let (targets, vectors) = weights.noted.take();
        Ok(Built { network, targets, vectors })
    }
}

impl<N: ?Sized> Part<DryRun, N> {
    /// Builds the network without values, and lists the weights that it asks for. `log` learns of each use of those that
    /// could be streamed.
    pub fn survey<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        policy: &Rc<Policy>,
        dry: &DryRun,
        log: &UseLog,
    ) -> Result<(Built<DryTensor, N>, Vec<Listed<'a>>)> {
        let list = Rc::new(RefCell::new(Vec::new()));
        let (listed, dry, log) = (list.clone(), dry.clone(), log.clone());
        let note = move |weight: Weight<'a>, origin: Option<u64>| {
            let (rows, cols, precision) = (weight.rows(), weight.cols(), weight.precision);
            let (tensor, log) = (dry.tensor(rows, cols, precision), log.clone());
            let (host_bytes, scale_bytes) = (dry.bytes(rows, cols, precision), dry.bytes(rows, 0, precision));
            let streamable =
                origin.map(|origin| Streamable { id: log.add(host_bytes - scale_bytes), origin, host_bytes });
            listed.borrow_mut().push(Listed { weight, streamable });
            let Some(Streamable { id, .. }) = streamable else { return Placed::Resident(tensor) };
            Placed::Surveyed(tensor, Box::new(move || log.note_use(id)))
        };
        Ok((self.construct(checkpoint, policy, Rc::new(note))?, list.take()))
    }
}

/// Answers a constructor that asks for a weight. One that comes with its [origin](Streamable::origin) may be streamed.
type Supply<'a, B> = Rc<dyn Fn(Weight<'a>, Option<u64>) -> Placed<<B as Backend>::Tensor> + 'a>;

/// The tensors under one module of a network, such as `layers.0.attention`.
pub(crate) struct Weights<'a, B: Backend> {
    source: &'a dyn TensorSource,
    /// The module's path, with a dot at its end unless it is empty.
    prefix: String,
    pub role: Role,
    pub policy: Rc<Policy>,
    supply: Supply<'a, B>,
    /// The targets and vectors of the network so far. See [`Built`].
    noted: Rc<RefCell<(Targets, Vec<B::Tensor>)>>,
}

#[cfg(test)]
impl<'a, B: Backend> Weights<'a, B> {
    /// The weights of layers that belong to no network.
    pub fn loose(source: &'a dyn TensorSource, policy: Rc<Policy>, backend: &'a B) -> Self {
        let supply = Rc::new(|weight, _| Placed::Resident(backend.load(&[weight], &|_| ()).unwrap().remove(0)));
        Self { source, prefix: String::new(), role: Role::Auxiliary, policy, supply, noted: Rc::default() }
    }

    /// The same weights, with those that may be streamed given on demand.
    pub fn streamed(self) -> Self {
        use omni_backend::Tensor;

        let resident = self.supply;
        let supply = move |weight, origin: Option<u64>| match resident(weight, origin) {
            Placed::Resident(x) if origin.is_some() => Placed::OnDemand(x.precision(), Box::new(move || Ok(x.clone()))),
            placed => placed,
        };
        Self { supply: Rc::new(supply), ..self }
    }
}

impl<'a, B: Backend> Weights<'a, B> {
    /// The submodule `name`.
    pub fn at(&self, name: impl Display) -> Self {
        self.with(self.path(name) + ".", self.role)
    }

    /// The submodule `name`, which is a block that the denoiser runs on the image's tokens at every step.
    pub fn block(&self, name: impl Display) -> Self {
        self.with(self.path(name) + ".", Role::ImageStream)
    }

    /// The submodule `name`, which is one of the text encoder's layers.
    pub fn encoder_layer(&self, name: impl Display) -> Self {
        self.with(self.path(name) + ".", Role::TextEncoder)
    }

    /// The same [block](Self::block), for those of its layers that only text tokens pass through.
    pub fn text_stream(&self) -> Self {
        self.with(self.prefix.clone(), Role::TextStream)
    }

    fn with(&self, prefix: String, role: Role) -> Self {
        let (policy, supply, noted) = (self.policy.clone(), self.supply.clone(), self.noted.clone());
        Self { source: self.source, prefix, role, policy, supply, noted }
    }

    /// The full name of a submodule or tensor.
    pub fn path(&self, name: impl Display) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.source.contains(&self.path(name))
    }

    /// See [`TensorSource::honour_mark`].
    pub fn honour_mark(&self, mark: &str) -> bool {
        self.source.honour_mark(mark)
    }

    /// See [`TensorSource::table`].
    pub fn table(&self, name: &str, shape: [usize; 2]) -> Result<Box<dyn Table>> {
        self.source.table(&self.path(name), shape)
    }

    /// A tensor's rows in the file, to rearrange and then [`stack`](Self::stack).
    pub fn stored(&self, name: &str, shape: &[usize]) -> Result<StoredRows<'a>> {
        self.stored_at(&self.path(name), shape)
    }

    /// [`stored`](Self::stored), by the tensor's full name.
    pub fn stored_at(&self, path: &str, shape: &[usize]) -> Result<StoredRows<'a>> {
        self.source.matrix(path, shape)
    }

    /// The tensor on the device for `weight`.
    pub fn load(&self, weight: Weight<'a>) -> B::Tensor {
        let Placed::Resident(tensor) = (self.supply)(weight, None) else { unreachable!("it may not be streamed") };
        tensor
    }

    /// Like [`load`](Self::load), for a weight that may be streamed, or stay packed. `origin` says what it is made of.
    pub fn place(&self, weight: Weight<'a>, origin: impl Hash) -> Placed<B::Tensor> {
        let origin = Some(BuildHasherDefault::<DefaultHasher>::new().hash_one(origin));
        match weight.pack() {
            Some((words, packed)) => Placed::Packed(packed, Box::new((self.supply)(words, origin))),
            None => (self.supply)(weight, origin),
        }
    }

    /// One tensor on the device, made of all the rows of `parts`.
    pub fn stack(&self, parts: impl IntoIterator<Item = StoredRows<'a>>) -> B::Tensor {
        self.load(Weight::stack(parts.into_iter().collect()))
    }

    /// A vector, as one row.
    pub fn vector(&self, name: &str, len: usize) -> Result<B::Tensor> {
        Ok(self.stack([self.stored(name, &[len])?]))
    }

    pub fn rms_norm(&self, name: &str, width: usize, eps: f32) -> Result<Norm<B::Tensor>> {
        Ok(Norm { kind: NormKind::Rms, weight: Some(self.norm_weights(&[name], width)?), eps })
    }

    /// The weights of the norms `names`, a row for each.
    pub fn norm_weights(&self, names: &[&str], width: usize) -> Result<B::Tensor> {
        let rows = names.iter().map(|name| self.at(name).stored("weight", &[width])).collect::<Result<Vec<_>>>()?;
        let origins = names.iter().map(|name| self.origin(name, width)).collect();
        Ok(self.note_vector(VectorTarget { origins, parameter: "weight" }, self.stack(rows)))
    }

    /// All the `outputs` of the layer `name`.
    pub fn origin(&self, name: &str, outputs: usize) -> Origin {
        Origin { layer: self.path(name), outputs, rows: 0..outputs }
    }

    /// An origin for each of `parts`, which are a layer's name and so many outputs. Neighbours with one name are *fused*:
    /// they are the rows of that layer, in order.
    pub fn origins<'n>(&self, parts: impl IntoIterator<Item = (&'n str, usize)>) -> Vec<Origin> {
        let (parts, mut origins): (Vec<_>, _) = (parts.into_iter().collect(), Vec::new());
        for fused in parts.chunk_by(|a, b| a.0 == b.0) {
            let rows = Packing::new(fused.iter().map(|(_, outputs)| *outputs));
            let layer = self.origin(fused[0].0, rows.rows());
            origins.extend(rows.sequences().map(|rows| layer.slice(rows)));
        }
        origins
    }

    /// Where the rows of `origin` are in its [stored](Self::stored_at) weight and bias.
    pub fn stored_rows(&self, Origin { layer, outputs, rows }: &Origin) -> Range<usize> {
        if !self.source.swaps_halves(&format!("{layer}.weight")) {
            return rows.clone();
        }
        let first = (rows.start + outputs / 2) % outputs;
        assert!(rows.start % (outputs / 2) + rows.len() <= outputs / 2, "the rows lie in both halves");
        first..first + rows.len()
    }

    /// Lets adapters change a projection, and returns its index among the [targets](Targets::projections).
    pub fn note_projection(&self, target: ProjectionTarget) -> usize {
        let projections = &mut self.noted.borrow_mut().0.projections;
        projections.push(target);
        projections.len() - 1
    }

    /// Lets adapters change `vector`, and returns it.
    pub fn note_vector(&self, target: VectorTarget, vector: B::Tensor) -> B::Tensor {
        let (targets, vectors) = &mut *self.noted.borrow_mut();
        targets.vectors.push(target);
        vectors.push(vector.clone());
        vector
    }

    /// Says that the checkpoint has the module `name`, which is left out because nothing would read its result.
    pub fn skip(&self, name: &str) {
        self.noted.borrow_mut().0.skipped.push(self.path(name));
    }
}
