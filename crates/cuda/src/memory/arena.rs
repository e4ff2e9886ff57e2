//! The memory that activations live in.
//!
//! The arena is one range of addresses as long as the GPU's memory, backed by real memory only up to the most that was
//! ever in use. Making a tensor is a look-up in a free list; the driver is called only when a request needs more than
//! any before it. Because it is one range, freed pieces always merge, and varied sizes cannot make it creep upwards.
//! A GPU that cannot reserve addresses gets [`Slabs`] instead.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use cudarc::driver::{result, sys};
use omni_backend::{Error, Result, Withheld};

use super::ALIGNMENT;
use super::free_list::FreeList;
use super::slabs::Slabs;
use crate::gpu::Gpu;
use crate::status::Status;

/// The arena grows by multiples of this, which every GPU's page size divides.
const GROWTH: usize = 32 << 20;

pub(crate) struct Arena {
    gpu: Gpu,
    base: u64,
    reserved: usize,
    mapped: Cell<usize>,
    free: RefCell<FreeList>,
    pub withheld: Withheld<(usize, usize)>,
    /// With these nothing is reserved or mapped, and `base` is 0.
    slabs: Option<RefCell<Slabs<Allocation>>>,
}

impl Arena {
    /// `plain_allocations` takes slabs even on a GPU that can reserve addresses.
    pub fn new(gpu: &Gpu, plain_allocations: bool) -> Result<Rc<Self>> {
        let (reserved, mut base, mut slabs) = (gpu.memory()?.1.next_multiple_of(GROWTH), 0, None);
        let can_map = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        if plain_allocations || gpu.context.attribute(can_map).or_fail("reserving addresses")? == 0 {
            tracing::info!("the GPU has no virtual memory management, so images of varied sizes will take more memory");
            slabs = Some(RefCell::new(Slabs::new(GROWTH)));
        } else {
            // SAFETY: this only reserves addresses, and writes the first to a live integer.
            unsafe { sys::cuMemAddressReserve(&mut base, reserved, GROWTH, 0, 0) }.or_fail("reserving addresses")?;
        }
        let (free, withheld) = Default::default();
        Ok(Rc::new(Self { gpu: gpu.clone(), base, reserved, mapped: Cell::new(0), free, withheld, slabs }))
    }

    /// The bytes that are backed by memory.
    pub fn mapped(&self) -> usize {
        self.slabs.as_ref().map_or(self.mapped.get(), |slabs| slabs.borrow().bytes())
    }

    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Allocation> {
        let (bytes, mut free) = (bytes.max(1).next_multiple_of(ALIGNMENT), self.free.borrow_mut());
        let offset = loop {
            if let Some(offset) = free.take(bytes) {
                break offset;
            }
            if let Some(slabs) = &self.slabs {
                let allocate = |bytes| Allocation::separate(&self.gpu, bytes).map(|slab| (slab.address as usize, slab));
                slabs.borrow_mut().grow(&mut free, bytes, allocate)?;
                continue;
            }
            let end = self.mapped();
            let more = (bytes - free.free_before(end)).next_multiple_of(GROWTH);
            self.grow(more)?;
            free.give(end, more);
        };
        Ok(Allocation {
            address: self.base + offset as u64,
            bytes,
            owner: Owner::Arena(self.clone(), self.withheld.next_number()),
        })
    }

    /// Lets these pieces be used again, each given by its offset and its length.
    pub fn release(&self, pieces: impl IntoIterator<Item = (usize, usize)>) {
        pieces.into_iter().for_each(|(offset, bytes)| self.free.borrow_mut().give(offset, bytes));
    }

    fn grow(&self, bytes: usize) -> Result<()> {
        if self.mapped() + bytes > self.reserved {
            return Err(Error::OutOfMemory { bytes });
        }
        let (end, mut handle) = (self.base + self.mapped() as u64, 0);
        let location = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.gpu.context.ordinal() as i32,
        };
        let access =
            sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: zero is the default of every property. The range lies in our reservation and is not mapped yet, and
        // the mapping keeps the memory alive once the handle is released.
        unsafe {
            let type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            let properties = sys::CUmemAllocationProp { type_, location, ..std::mem::zeroed() };
            allocated(sys::cuMemCreate(&mut handle, bytes, &properties, 0).result(), bytes)?;
            sys::cuMemMap(end, bytes, 0, handle, 0).or_fail("mapping memory")?;
            sys::cuMemRelease(handle).or_fail("mapping memory")?;
            sys::cuMemSetAccess(end, bytes, &access, 1).or_fail("mapping memory")?;
        }
        self.mapped.set(self.mapped() + bytes);
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.slabs.is_some() {
            return;
        }
        // A failure here means that the context is lost, and its memory with it.
        let _ = self.gpu.streams.synchronize();
        // SAFETY: every allocation holds the arena, so none is left, and the streams have finished with them.
        unsafe {
            if self.mapped() > 0 {
                sys::cuMemUnmap(self.base, self.mapped());
            }
            sys::cuMemAddressFree(self.base, self.reserved);
        }
    }
}

fn allocated<T>(outcome: std::result::Result<T, result::DriverError>, bytes: usize) -> Result<T> {
    match outcome {
        Err(result::DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Err(Error::OutOfMemory { bytes }),
        outcome => outcome.or_fail("allocating memory"),
    }
}

/// Some GPU memory, freed when dropped. Work that is already enqueued may go on using it.
pub(crate) struct Allocation {
    pub address: u64,
    pub bytes: usize,
    owner: Owner,
}

enum Owner {
    /// With the allocation's number.
    Arena(Rc<Arena>, u64),
    Driver(Gpu),
}

impl Allocation {
    /// Memory straight from the driver, outside any arena.
    pub fn separate(gpu: &Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the memory is only handed to the GPU, never read by the host.
        let address = allocated(unsafe { result::malloc_sync(bytes.max(1)) }, bytes)?;
        Ok(Self { address, bytes, owner: Owner::Driver(gpu.clone()) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match &self.owner {
            Owner::Arena(arena, number) => {
                arena.release(arena.withheld.free(*number, ((self.address - arena.base) as usize, self.bytes)))
            }
            Owner::Driver(gpu) => {
                let _ = gpu.streams.synchronize();
                // SAFETY: the streams have finished with the memory. A failure means that the context is lost anyway.
                let _ = unsafe { result::free_sync(self.address) };
            }
        }
    }
}
