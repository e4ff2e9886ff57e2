//! Adapters (LoRA), from their files to the rows of a packed batch.
//!
//! | Module | Job |
//! |---|---|
//! | `header`, `keys`, `alpha` | A file's tensors, what their names mean, and how strongly they apply. |
//! | `modules`, `changes` | The layer that each name stands for, and the file's change to it, checked. |
//! | `recipe`, `share` | Those changes as the matrices of one rank. |
//! | `applied` | The adapters of each sequence, on the device. |

mod alpha;
mod applied;
mod changes;
mod header;
mod keys;
mod modules;
mod recipe;
mod share;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use memmap2::MmapMut;
use omni_backend::{Backend, Dtype, StoredRows, Weight};
use omni_core::{AdapterId, Device};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use ring::digest::{self, SHA256};

use self::alpha::Alphas;
pub(crate) use self::applied::{AdaptedRows, Adapter, Adapters};
use self::changes::Changes;
use self::header::Header;
pub(crate) use self::modules::Modules;
use self::recipe::Recipe;
use self::share::Share;
use crate::weights::Targets;

/// A file is read and hashed in pieces of this size, on many threads.
const PIECE_BYTES: usize = 2 << 20;
const LARGEST_CONFIG: u64 = 1 << 20;
/// A GPU starts each matrix on a multiple of the first size, and allocates multiples of the second.
const ALIGNMENTS: [usize; 2] = [256, 2 << 20];

/// The threads that read adapters. The CPU backend's steps run on rayon's global pool, and must not queue behind a read.
static READERS: LazyLock<ThreadPool> =
    LazyLock::new(|| ThreadPoolBuilder::new().build().expect("threads can be started"));

type Outcome<T> = Result<T, BadAdapter>;

/// Why an adapter cannot be used, and the remedy. It does not name the adapter.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadAdapter(String);

impl From<std::io::Error> for BadAdapter {
    fn from(error: std::io::Error) -> Self {
        Self(format!("the file cannot be read: {error}; if it is being written, try again once it is whole"))
    }
}

/// An adapter's open files.
#[derive(Debug)]
pub struct AdapterFiles {
    /// The safetensors file.
    pub weights: File,
    /// A PEFT folder's `adapter_config.json`.
    pub config: Option<File>,
}

/// What an adapter's header tells.
#[derive(Clone, Debug)]
pub struct AdapterInfo {
    /// The most memory that it takes on a rank's device.
    pub bytes: u64,
    /// See [`omni_core::Adapter::token_bytes`].
    pub token_bytes: u64,
    /// A line for each kind of tensor in it that is not used.
    pub warnings: Vec<String>,
}

/// One rank's share of an adapter, ready to be copied to the device.
pub struct HostAdapter {
    /// A hash of every byte of the adapter's files.
    pub digest: String,
    /// The memory that it takes on the device.
    pub bytes: u64,
    share: Share,
    /// The values of the share's matrices, end to end.
    values: MmapMut,
    dtype: Dtype,
}

/// Checks adapters against one model, and reads them. It touches no device, so any thread may use it.
#[derive(Clone)]
pub struct AdapterReader {
    modules: Arc<Modules>,
    /// The targets of one rank, or of every rank whose share differs.
    ranks: Arc<[Targets]>,
    dtype: Dtype,
}

impl AdapterReader {
    pub(crate) fn new(modules: Arc<Modules>, ranks: impl Into<Arc<[Targets]>>, device: Device) -> Self {
        Self { modules, ranks: ranks.into(), dtype: if device == Device::Cuda { Dtype::Bf16 } else { Dtype::F32 } }
    }

    /// Checks the names and shapes of an adapter's tensors, without reading its matrices.
    pub fn inspect(&self, files: &AdapterFiles) -> Outcome<AdapterInfo> {
        let read = |at: usize, out: &mut [u8]| Ok(files.weights.read_exact_at(out, at as u64)?);
        let changes = self.changes(header::length(&files.weights)?, &read, read_config(files)?.as_deref())?;
        let shares: Vec<_> = self.ranks.iter().map(|targets| Share::new(&changes, targets)).collect();
        let bytes = shares.iter().map(|share| self.bytes(share)).max().unwrap_or(0);
        let width = shares.iter().map(Share::shrunk_width).max().unwrap_or(0);
        Ok(AdapterInfo { bytes, token_bytes: (width * self.dtype.block_bytes()) as u64, warnings: changes.warnings })
    }

    /// The [`AdapterInfo::token_bytes`] of a delta for the layer with the widest input. A usual LoKr has as many, and a LoRA far fewer.
    pub fn dense_token_bytes(&self) -> u64 {
        let width = self.ranks.iter().map(Targets::widest_input).max().unwrap_or(0);
        (width * self.dtype.block_bytes()) as u64
    }

    /// Reads an adapter whole, and converts the rank's share of it. The digest is of the very bytes that were converted.
    pub fn read(&self, files: &AdapterFiles) -> Outcome<HostAdapter> {
        READERS.install(|| self.read_in_parallel(files))
    }

    fn read_in_parallel(&self, files: &AdapterFiles) -> Outcome<HostAdapter> {
        let (config, length) = (read_config(files)?, header::length(&files.weights)?);
        let mut file = zeros(length)?;
        let read_piece = |(index, piece): (usize, &mut [u8])| -> Outcome<_> {
            files.weights.read_exact_at(piece, (index * PIECE_BYTES) as u64)?;
            Ok(digest::digest(&SHA256, piece))
        };
        let pieces = file.par_chunks_mut(PIECE_BYTES).enumerate().map(read_piece).collect::<Outcome<Vec<_>>>()?;
        let mut all = digest::Context::new(&SHA256);
        pieces.iter().for_each(|piece| all.update(piece.as_ref()));
        all.update(config.as_deref().unwrap_or_default());
        let digest = all.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();

        let read = |at: usize, out: &mut [u8]| {
            out.copy_from_slice(&file[at..at + out.len()]);
            Ok(())
        };
        let share = Share::new(&self.changes(length, &read, config.as_deref())?, &self.ranks[0]);
        let mut values = zeros(share.matrices.iter().map(|recipe| recipe.bytes(self.dtype)).sum())?;
        let mut rest = &mut values[..];
        let place = |recipe: &Recipe| rest.split_off_mut(..recipe.bytes(self.dtype)).expect("each matrix has room");
        let places: Vec<_> = share.matrices.iter().map(place).collect();
        share.matrices.par_iter().zip(places).try_for_each(|(recipe, out)| recipe.make(&file, self.dtype, out))?;
        // Freeing so much memory takes long enough to delay the first image.
        READERS.spawn(move || drop(file));
        Ok(HostAdapter { digest, bytes: self.bytes(&share), share, values, dtype: self.dtype })
    }

    fn changes(&self, length: usize, read: header::Read<'_>, config: Option<&[u8]>) -> Outcome<Changes> {
        let header = Header::new(length, read)?;
        Changes::new(&header, &Alphas::new(config, header.peft_metadata())?, &self.modules)
    }

    fn bytes(&self, share: &Share) -> u64 {
        let [matrix, allocation] = if self.dtype == Dtype::Bf16 { ALIGNMENTS } else { [1, 1] };
        let sizes = share.matrices.iter().map(|recipe| recipe.bytes(self.dtype).next_multiple_of(matrix));
        sizes.sum::<usize>().next_multiple_of(allocation) as u64
    }
}

impl HostAdapter {
    /// Copies the matrices to the device.
    pub(crate) fn load<B: Backend>(self, backend: &B, id: AdapterId) -> omni_backend::Result<Adapter<B::Tensor>> {
        let mut rest = &self.values[..];
        let stored = self.share.matrices.iter().map(|recipe| {
            let bytes = rest.split_off(..recipe.bytes(self.dtype)).expect("each matrix has room");
            StoredRows::matrix(bytes, self.dtype, recipe.rows, recipe.cols)
        });
        let weights: Vec<_> = stored.map(|rows| Weight::stack(vec![rows])).collect();
        let tensors = if weights.is_empty() { Vec::new() } else { backend.load(&weights, &|_| ())? };
        let adapter = self.share.with_tensors(id, &tensors);
        READERS.spawn(move || drop(self));
        Ok(adapter)
    }
}

fn read_config(files: &AdapterFiles) -> Outcome<Option<Vec<u8>>> {
    let Some(file) = &files.config else { return Ok(None) };
    let length = file.metadata()?.len();
    if length > LARGEST_CONFIG {
        return Err(BadAdapter("adapter_config.json is larger than 1 MiB; use the file that PEFT saved".into()));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(Some(bytes))
}

/// A buffer whose size a file decides, so that running out of memory is an error rather than an abort.
fn zeros(length: usize) -> Outcome<MmapMut> {
    let refusal = |_| BadAdapter(format!("the host lacks {} MiB of memory to read it; free some", length >> 20));
    let buffer = MmapMut::map_anon(length).map_err(refusal)?;
    // Huge pages take fewer faults to fill. A system without them refuses, which does no harm.
    #[cfg(target_os = "linux")]
    buffer.advise(memmap2::Advice::HugePage).ok();
    Ok(buffer)
}
