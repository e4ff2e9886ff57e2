//! A transformer's residual stream.

use omni_backend::{Backend, Branch, Modulation, Norm, Packing, Precision, Result};

/// The residual stream of a packed batch.
///
/// Adding a branch is put off until the next sublayer reads the stream, so that the add and that sublayer's norm are
/// one pass over memory, even across the boundary between two blocks.
pub(crate) struct Stream<'a, B: Backend> {
    backend: &'a B,
    packing: &'a Packing,
    x: B::Tensor,
    pending: Option<Branch<B::Tensor>>,
}

impl<'a, B: Backend> Stream<'a, B> {
    pub fn new(backend: &'a B, x: B::Tensor, packing: &'a Packing) -> Self {
        Self { backend, packing, x, pending: None }
    }

    /// A sublayer's input, in the `precision` that it takes: `norm(x) * (1 + scale) + shift`.
    pub fn read(
        &mut self,
        norm: &Norm<B::Tensor>,
        modulation: Option<&Modulation<B::Tensor>>,
        precision: Precision,
    ) -> Result<B::Tensor> {
        let Some(branch) = self.pending.take() else {
            return self.backend.norm(&self.x, norm, modulation, self.packing, precision);
        };
        let normed;
        (self.x, normed) = self.backend.add_norm(&self.x, &branch, norm, modulation, self.packing, precision)?;
        Ok(normed)
    }

    /// Adds the output of the sublayer that last read the stream.
    pub fn add(&mut self, branch: Branch<B::Tensor>) {
        assert!(self.pending.replace(branch).is_none(), "two branches were added with no read between them");
    }

    pub fn finish(self) -> Result<B::Tensor> {
        match &self.pending {
            Some(branch) => self.backend.add(&self.x, branch, self.packing),
            None => Ok(self.x),
        }
    }
}
