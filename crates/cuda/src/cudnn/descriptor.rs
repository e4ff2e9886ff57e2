//! cuDNN's descriptors: untyped bags of attributes, made safe to fill in.

use std::ffi::c_void;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Attribute, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind,
};
use omni_backend::Result;

use crate::status::Status;

#[repr(transparent)]
pub(super) struct Descriptor(sys::cudnnBackendDescriptor_t);

pub(super) enum Value<'a> {
    Integers(&'a [i64]),
    Addresses(&'a [u64]),
    Float(f32),
    Flag(bool),
    DataType(sys::cudnnDataType_t),
    ConvolutionMode(sys::cudnnConvolutionMode_t),
    Heuristic(sys::cudnnBackendHeurMode_t),
    Handle(sys::cudnnHandle_t),
    Descriptor(&'a Descriptor),
}

impl Value<'_> {
    fn raw(&self) -> (Type, usize, *const c_void) {
        fn one<T>(kind: Type, value: &T) -> (Type, usize, *const c_void) {
            (kind, 1, std::ptr::from_ref(value).cast())
        }
        match self {
            Self::Integers(values) => (CUDNN_TYPE_INT64, values.len(), values.as_ptr().cast()),
            Self::Addresses(values) => (CUDNN_TYPE_VOID_PTR, values.len(), values.as_ptr().cast()),
            Self::Float(value) => one(CUDNN_TYPE_FLOAT, value),
            Self::Flag(value) => one(CUDNN_TYPE_BOOLEAN, value),
            Self::DataType(value) => one(CUDNN_TYPE_DATA_TYPE, value),
            Self::ConvolutionMode(value) => one(CUDNN_TYPE_CONVOLUTION_MODE, value),
            Self::Heuristic(value) => one(CUDNN_TYPE_HEUR_MODE, value),
            Self::Handle(value) => one(CUDNN_TYPE_HANDLE, value),
            Self::Descriptor(value) => one(CUDNN_TYPE_BACKEND_DESCRIPTOR, &value.0),
        }
    }
}

impl Descriptor {
    fn empty(kind: Kind) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) }.or_fail("making a descriptor")?;
        Ok(Self(raw))
    }

    /// A finalised descriptor. Those among its attributes must outlive it.
    pub fn build(kind: Kind, attributes: &[(Attribute, Value<'_>)]) -> Result<Self> {
        let descriptor = Self::empty(kind)?;
        for (attribute, value) in attributes {
            let (value_type, count, values) = value.raw();
            // SAFETY: `raw` gives the type and count of what it points to, and cuDNN checks them against the attribute.
            let set =
                unsafe { sys::cudnnBackendSetAttribute(descriptor.0, *attribute, value_type, count as i64, values) };
            set.or_fail("filling in a descriptor")?;
        }
        // SAFETY: the descriptor is live.
        unsafe { sys::cudnnBackendFinalize(descriptor.0) }.or_fail("checking a descriptor")?;
        Ok(descriptor)
    }

    pub fn raw(&self) -> sys::cudnnBackendDescriptor_t {
        self.0
    }

    pub fn integer(&self, attribute: Attribute) -> Result<i64> {
        let mut value = [0];
        self.get(attribute, CUDNN_TYPE_INT64, &mut value)?;
        Ok(value[0])
    }

    /// Up to `most` descriptors of the given kind.
    pub fn list(&self, attribute: Attribute, kind: Kind, most: usize) -> Result<Vec<Self>> {
        let mut list = (0..most).map(|_| Self::empty(kind)).collect::<Result<Vec<_>>>()?;
        let count = self.get(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut list)?;
        list.truncate(count);
        Ok(list)
    }

    fn get<T>(&self, attribute: Attribute, value_type: Type, values: &mut [T]) -> Result<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: both callers pass the `T` of `value_type`, and cuDNN fills in at most `room` of them.
        unsafe {
            sys::cudnnBackendGetAttribute(self.0, attribute, value_type, room, &mut count, values.as_mut_ptr().cast())
        }
        .or_fail("reading a descriptor")?;
        Ok(count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is destroyed once.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.0) };
    }
}
