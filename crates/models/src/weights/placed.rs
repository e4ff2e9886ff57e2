//! A weight before it is loaded, and after.

use std::ops::Range;

use omni_backend::{Backend, Packed, Precision, Result, Tensor, Weight};

/// A weight that a network's constructor has asked for.
pub(crate) struct Listed<'a> {
    pub weight: Weight<'a>,
    /// `None` if it must be resident.
    pub streamable: Option<Streamable>,
}

/// What streaming needs to know about a weight.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Streamable {
    /// Its name in the [order](crate::streaming::Order) of use.
    pub id: usize,
    /// A hash of the layers, rows and columns that it is made of. Ranks whose weights have one origin share their copy.
    pub origin: u64,
    /// The size of that copy.
    pub host_bytes: usize,
}

/// A weight as a layer holds it.
pub(crate) enum Placed<T> {
    Resident(T),
    /// The function gives a tensor that is good for the next operation only.
    OnDemand(Precision, Box<dyn Fn() -> Result<T>>),
    /// A survey's weight that could be streamed. It counts as resident, and the function is told of each use.
    Surveyed(T, Box<dyn Fn()>),
    /// A quantised file's blocks, which are themselves resident or streamed, and are unpacked for each use.
    Packed(Packed, Box<Self>),
}

impl<T: Tensor> Placed<T> {
    pub fn precision(&self) -> Precision {
        match self {
            Self::Resident(tensor) | Self::Surveyed(tensor, _) => tensor.precision(),
            Self::OnDemand(precision, _) => *precision,
            Self::Packed(packed, _) => packed.precision,
        }
    }

    /// The weight on the device, for an operation that is about to be enqueued.
    pub fn get(&self, backend: &impl Backend<Tensor = T>) -> Result<T> {
        match self {
            Self::Resident(tensor) => Ok(tensor.clone()),
            Self::OnDemand(_, get) => get(),
            Self::Surveyed(tensor, note_use) => {
                note_use();
                Ok(tensor.clone())
            }
            Self::Packed(packed, words) => backend.unpack(&words.get(backend)?, packed),
        }
    }

    /// Counts as a use in a survey, and does nothing else. Weights whose uses interleave are streamed together.
    pub fn note_use(&self) {
        match self {
            Self::Surveyed(_, note) => note(),
            Self::Packed(_, words) => words.note_use(),
            Self::Resident(_) | Self::OnDemand(..) => {}
        }
    }

    /// Some rows of what [`get`](Self::get) gives. Only those are unpacked.
    pub fn get_rows(&self, backend: &impl Backend<Tensor = T>, rows: Range<usize>) -> Result<T> {
        match self {
            Self::Packed(packed, words) => backend.unpack(&words.get(backend)?, &packed.slice_rows(rows)),
            _ => Ok(self.get(backend)?.slice_rows(rows)),
        }
    }
}
