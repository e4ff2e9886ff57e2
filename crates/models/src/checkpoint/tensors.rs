//! Files of weights, mapped into memory, and their tensors under the names that the files give them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use omni_backend::{Dtype, StoredRows, StoredScales};

use super::FETCH_AGAIN;
use super::files::{check_not_pointer, unreadable};
use super::header::{Entry, Fault, Header};
use super::source::{Table, matrix_shape};
use crate::{Error, Result};

/// The tensors of one or more files.
pub(super) type Tensors = BTreeMap<String, Stored>;

pub(super) struct Mapped {
    pub path: PathBuf,
    /// See [`Header::metadata`].
    pub metadata: BTreeMap<String, String>,
    handle: Arc<File>,
    bytes: Mmap,
}

/// A tensor in a mapped file.
pub(super) struct Stored {
    pub file: Arc<Mapped>,
    pub entry: Entry,
}

/// Maps the files. Where two have a tensor of the same name, the later one counts.
pub(super) fn map(paths: &[PathBuf]) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for path in paths {
        // aria2 gives a file its final name and size at once, so a header can be sound while the values are zeros.
        let control = PathBuf::from(format!("{}.aria2", path.display()));
        if control.exists() {
            return Err(Error::file(&control, "aria2 has not finished this download; run it again to resume"));
        }
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only. As with any mapped checkpoint, its files must not be rewritten while it loads.
        let opened = File::open(path).and_then(|file| Ok((unsafe { Mmap::map(&file) }?, Arc::new(file))));
        let (bytes, handle) = opened.map_err(|error| unreadable(path, &error))?;
        check_not_pointer(path, &bytes)?;
        let header = Header::read(&bytes).map_err(|fault| explain(path, bytes.len(), fault))?;
        let file = Arc::new(Mapped { path: path.clone(), metadata: header.metadata, handle, bytes });
        tensors.extend(header.tensors.into_iter().map(|(name, entry)| (name, Stored { file: file.clone(), entry })));
    }
    Ok(tensors)
}

fn explain(path: &Path, length: usize, fault: Fault) -> Error {
    let problem = match fault {
        Fault::CutShort if length == 0 => format!("this file is empty; {FETCH_AGAIN}"),
        Fault::CutShort => {
            format!("this file is cut short: its {length} bytes are not what its header lists; {FETCH_AGAIN}")
        }
        Fault::Damaged(how) => format!("this file is damaged, or neither safetensors nor GGUF ({how}); {FETCH_AGAIN}"),
        Fault::Unsupported(problem) => problem,
    };
    Error::file(path, problem)
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes[self.entry.range.clone()]
    }

    /// Its type, if that is f32, f16 or bf16.
    pub fn float_type(&self) -> Option<Dtype> {
        self.entry.dtype.filter(|dtype| matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16))
    }
}

/// A stored tensor, and how its bytes become its values.
pub(super) struct Decoded<'a> {
    pub stored: &'a Stored,
    pub dtype: Dtype,
    pub scales: Option<StoredScales<'a>>,
}

impl<'a> Decoded<'a> {
    /// The tensor as the matrix of [`matrix_shape`]. `shape` must have as many values as it has.
    pub fn matrix(&self, shape: &[usize]) -> StoredRows<'a> {
        let [rows, cols] = matrix_shape(shape);
        StoredRows::matrix(self.stored.bytes(), self.dtype, rows, cols).scaled(self.scales)
    }

    /// The tensor as a table of this `shape`.
    pub fn table(&self, shape: [usize; 2]) -> Box<dyn Table> {
        let (Stored { file, entry }, matrix) = (self.stored, self.matrix(&shape));
        let scales = self.scales.map(|_| (0..shape[0]).map(|row| matrix.scale(row)).collect());
        let (path, handle) = (file.path.clone(), file.handle.clone());
        Box::new(FileTable { path, handle, start: entry.range.start, dtype: self.dtype, scales })
    }
}

/// A table that is read with system calls rather than through the map, so that a file which is cut short later gives an
/// error and not a crash.
struct FileTable {
    path: PathBuf,
    handle: Arc<File>,
    start: usize,
    dtype: Dtype,
    /// One for each row.
    scales: Option<Vec<f32>>,
}

impl Table for FileTable {
    fn read_row(&self, row: usize, out: &mut [f32]) -> Result<()> {
        let first = row * out.len();
        let range = self.dtype.bytes_of(first..first + out.len());
        let mut bytes = vec![0; range.len()];
        let read = self.handle.read_exact_at(&mut bytes, (self.start + range.start) as u64);
        read.map_err(|e| Error::file(&self.path, format!("cannot read this file any more: {e}; {FETCH_AGAIN}")))?;
        let scale = self.scales.as_ref().map_or(1.0, |scales| scales[row]);
        self.dtype.decode(&bytes, first % self.dtype.block_values(), scale, out);
        Ok(())
    }
}
