//! The host's copy of the streamed weights, in one file in memory that all ranks of a host map.
//!
//! The file is a list of entries, each a header and then a weight, both starting a page. A rank adds the entries that it
//! needs and no other rank has added, holding the file's lock. It writes their headers last, so that a rank that is killed
//! half way leaves nothing that looks whole. The launcher holds the file open, so a restarted rank finds its weights there.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};
use omni_backend::{Backend, HostWeight, Weight, free_host_bytes};
use rayon::prelude::*;

use crate::weights::Streamable;
use crate::{Error, Result};

/// A multiple of every system's page.
const PAGE: u64 = 64 << 10;

/// An entry's key, and the bytes of its weight. A header that has not been written reads as zeros.
type Header = [u64; 2];

/// Maps `weights` from the file at `path`, after converting those that it lacks. `progress` is told the values of each.
pub(super) fn share<B: Backend>(
    path: &Path,
    weights: &[(&Weight<'_>, Streamable)],
    progress: &(dyn Fn(usize) + Sync),
) -> Result<Vec<HostWeight>> {
    let failed =
        |error: io::Error| Error::file(path, format!("cannot keep the streamed weights in host memory: {error}"));
    let file = File::options().read(true).write(true).open(path).map_err(failed)?;
    file.lock().map_err(failed)?;
    let (mut entries, held) = read_entries(&file).map_err(failed)?;
    file.set_len(held).map_err(failed)?;

    let headers: Vec<Header> = weights.iter().map(|(weight, own)| [key(weight, own), own.host_bytes as u64]).collect();
    let mut end = held;
    for header in &headers {
        entries.entry(*header).or_insert_with(|| {
            let start = end;
            end += entry_bytes(header);
            start
        });
    }
    if let Some(available) = free_host_bytes(held).filter(|&available| available < end - held) {
        return Err(Error::HostTooSmall { needed: end - held, available });
    }
    file.set_len(end).map_err(failed)?;

    let map = |(&(weight, _), header): (&(&Weight<'_>, Streamable), &Header)| -> io::Result<MmapMut> {
        let start = entries[header];
        // SAFETY: an entry is written only here, before its header makes it known, and the file never shrinks past one.
        #[allow(unsafe_code)]
        let mut bytes =
            unsafe { MmapOptions::new().offset(start + PAGE).len(header[1] as usize).populate().map_mut(&file) }?;
        if start >= held {
            B::convert(weight, &mut bytes);
        }
        progress(weight.values());
        Ok(bytes)
    };
    let maps = weights.par_iter().zip(&headers).map(map).collect::<io::Result<Vec<_>>>().map_err(failed)?;
    for header in headers.iter().filter(|&header| entries[header] >= held) {
        file.write_all_at(bytemuck::bytes_of(header), entries[header]).map_err(failed)?;
    }
    // Closing the file would not release the lock, since the mappings keep it open.
    file.unlock().map_err(failed)?;
    let host_weight = |((weight, _), bytes): (&(&Weight<'_>, Streamable), MmapMut)| HostWeight {
        shape: [weight.rows(), weight.cols()],
        precision: weight.precision,
        bytes: Box::new(bytes),
    };
    Ok(weights.iter().zip(maps).map(host_weight).collect())
}

fn entry_bytes(&[_, bytes]: &Header) -> u64 {
    PAGE + bytes.next_multiple_of(PAGE)
}

/// The start of each whole entry, and the end of the last.
fn read_entries(file: &File) -> io::Result<(HashMap<Header, u64>, u64)> {
    let (length, mut entries, mut start) = (file.metadata()?.len(), HashMap::new(), 0);
    while start < length {
        let mut header = Header::default();
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), start)?;
        if header == Header::default() {
            break;
        }
        entries.insert(header, start);
        start += entry_bytes(&header);
    }
    Ok((entries, start))
}

/// Tells a weight from all others on the host. A row of each of its tensors tells it from the same weight of a checkpoint
/// that has been overwritten since.
fn key(weight: &Weight<'_>, streamable: &Streamable) -> u64 {
    let mut hasher = DefaultHasher::new();
    (streamable, weight.precision).hash(&mut hasher);
    for part in weight.parts() {
        let mut row = vec![0f32; part.cols()];
        part.read_row(0, &mut row);
        hasher.write(bytemuck::cast_slice(&row));
    }
    hasher.finish()
}
