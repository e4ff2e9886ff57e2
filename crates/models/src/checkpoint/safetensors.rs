//! The header of a safetensors file.

use omni_backend::Dtype;
use safetensors::{SafeTensorError, SafeTensors};

use super::header::{Entry, Fault, Header};

pub(super) fn read(bytes: &[u8]) -> Result<Header, Fault> {
    let (length, listed) = SafeTensors::read_metadata(bytes).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer
        | SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength => Fault::CutShort,
        error => Fault::Damaged(error.to_string()),
    })?;
    let data = size_of::<u64>() + length;
    let mut header =
        Header { metadata: listed.metadata().iter().flatten().map(clone_pair).collect(), ..Header::default() };
    for (name, info) in listed.tensors() {
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Some(Dtype::F32),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F8_E4M3 => Some(Dtype::E4m3),
            safetensors::Dtype::F8_E5M2 => Some(Dtype::E5m2),
            safetensors::Dtype::I8 => Some(Dtype::I8),
            _ => None,
        };
        // The library's own check of the file's length can overflow.
        let (start, end) = info.data_offsets;
        if end > bytes.len() - data {
            return Err(Fault::CutShort);
        }
        let (range, shape, type_name) = (data + start..data + end, info.shape.clone(), info.dtype.to_string());
        header.tensors.insert(name, Entry { range, shape, dtype, type_name });
    }
    Ok(header)
}

fn clone_pair((key, value): (&String, &String)) -> (String, String) {
    (key.clone(), value.clone())
}
