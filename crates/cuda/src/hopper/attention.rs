//! Launching `kernels/hopper/attention.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Attention, Packing, Result, Tensor};

use super::lots::{Division, KEYS, Lots};
use super::tiles::{QUERIES, Results, SIZE, Tiling, Work};
use super::{Hopper, tensor_map};
use crate::kernels::Argument;
use crate::{Cuda, GpuTensor};

/// Tiles are divided into lots only if that is predicted to save more than so many percent of the time.
const LEAST_SAVING: usize = 2;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct AttentionOperands {
    q: CUtensorMap,
    k: CUtensorMap,
    v: CUtensorMap,
    v_row: CUtensorMap,
    work: Work,
    lots: Lots,
}

impl Argument for AttentionOperands {}

impl Hopper {
    /// For checked operands with heads of 128, no mask, a key head for each query head, and some queries and keys.
    pub fn attend(&self, cuda: &Cuda, op: &Attention<'_, GpuTensor>, results: Results<'_>) -> Result<()> {
        let gpu = &cuda.gpu;
        let (tiling, division) =
            quickest(op.queries, op.keys, op.q.cols() / SIZE, gpu.free_multiprocessors(), gpu.routes.divides_keys());
        let (work, grid) = self.schedule(gpu, op, results, &tiling, division.claims())?;
        let operands = AttentionOperands {
            q: tensor_map(&op.q, QUERIES)?,
            k: tensor_map(&op.k, KEYS)?,
            v: tensor_map(&op.v, KEYS)?,
            v_row: tensor_map(&op.v, 1)?,
            work,
            lots: division.lots(self.handovers.address),
        };
        // SAFETY: the caller checked every shape.
        unsafe { cuda.kernels()?.launch("hopper_attention", grid, &[&operands]) }
    }
}

/// Whole tiles of both sizes, or large tiles of which the last are in lots, if the kernel `may_divide` keys and that is quicker.
fn quickest(
    queries: &Packing,
    keys: &Packing,
    heads: usize,
    multiprocessors: usize,
    may_divide: bool,
) -> (Tiling, Division) {
    let whole = Tiling::best(queries, heads, multiprocessors);
    let divided = may_divide.then(|| Division::new(queries, keys, heads, multiprocessors)).flatten();
    match divided.filter(|(_, time)| 100 * time < (100 - LEAST_SAVING) * whole.time(multiprocessors)) {
        Some((division, _)) => (Tiling::large(queries, heads), division),
        None => {
            let division = Division::none(whole.tiles());
            (whole, division)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_lots(queries: &[usize], keys: &[usize], heads: usize, may_divide: bool) -> bool {
        let [queries, keys] = [queries, keys].map(|lengths| Packing::new(lengths.iter().copied()));
        let (tiling, division) = quickest(&queries, &keys, heads, 132, may_divide);
        division != Division::none(tiling.tiles())
    }

    #[test]
    fn only_uneven_waves_are_divided() {
        // These are the cases of `long_keys_are_divided_among_thread_blocks`, which runs them on a GPU.
        let uneven: [(&[usize], &[usize], usize); 5] = [
            (&[200, 0, 7], &[1100, 9, 1025], 2),
            (&[1032], &[4128], 8),
            (&[3096], &[2049], 8),
            (&[1500], &[1500], 36),
            (&[384], &[2100], 21),
        ];
        for (queries, keys, heads) in uneven {
            assert_eq!([true, false].map(|may| has_lots(queries, keys, heads, may)), [true, false], "{queries:?}");
        }
        assert!(!has_lots(&[4128], &[4128], 30, true) && !has_lots(&[4120, 4102], &[4120, 4102], 24, true));
    }
}
