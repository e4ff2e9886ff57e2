//! The header of a GGUF file. candle parses it, and this checks what candle takes on trust.

use std::io::Cursor;

use candle_core::quantized::gguf_file::{Content, TensorInfo, Value};
use omni_backend::{Dtype, GgmlDType};

use super::header::{Entry, Fault, Header};

pub(super) const MAGIC: &[u8] = b"GGUF";
/// candle is shown only this much of a file, which bounds what a damaged count can make it allocate. A text encoder's
/// header, with its vocabulary, takes 6 MB.
const LONGEST_HEADER: usize = 16 << 20;
/// Followed by a tensor's name, this key gives the shape that it had before ComfyUI's converter flattened it.
const ORIGINAL_SHAPE: &str = "comfy.gguf.orig_shape.";

pub(super) fn read(bytes: &[u8]) -> Result<Header, Fault> {
    let head = &bytes[..bytes.len().min(LONGEST_HEADER)];
    check_alignment(head)?;
    let content = Content::read(&mut Cursor::new(head)).map_err(|error| explain(&error.to_string(), head == bytes))?;
    let entries =
        content.tensor_infos.iter().map(|(name, info)| Ok((name.clone(), entry(&content, name, info, bytes)?)));
    Ok(Header { tensors: entries.collect::<Result<_, _>>()?, ..Header::default() })
}

/// candle divides by `general.alignment`, so a zero must be found before candle reads the file.
fn check_alignment(head: &[u8]) -> Result<(), Fault> {
    const KEY: &[u8] = b"general.alignment";
    let is_zero = |start: usize| {
        // candle drops any NULs at the end of a key, and the type that follows may start with NULs too.
        let after = &head[start + KEY.len()..];
        let nuls = after.iter().take_while(|&&byte| byte == 0).count();
        // The types 0 to 5 are integers of one, two and four bytes.
        let is_zero_integer = |rest: &[u8]| match rest {
            [kind @ 0..6, 0, 0, 0, value @ ..] => value.starts_with(&[0; 4][..1 << (kind / 2)]),
            _ => false,
        };
        is_zero_integer(after) || is_zero_integer(&after[nuls..])
    };
    if memchr::memmem::find_iter(head, KEY).any(is_zero) {
        return Err(Fault::Damaged("its `general.alignment` is 0".into()));
    }
    Ok(())
}

/// The fault that a `message` of candle's stands for. `is_whole` says whether candle was shown the whole file.
fn explain(message: &str, is_whole: bool) -> Fault {
    let message = message.lines().next().unwrap_or_default();
    if let Some(number) = message.strip_prefix("unknown dtype for tensor ") {
        let name = match number.parse() {
            Ok(16..=23 | 29) => "one of the IQ types",
            Ok(34 | 35) => "one of the ternary TQ types",
            Ok(39) => "MXFP4",
            Ok(40) => "NVFP4",
            _ => "unknown",
        };
        return Fault::Unsupported(format!(
            "this GGUF file has tensors of type {number} ({name}), which Omni does not read; use a file in Q2_K to Q6_K, \
             Q4_0 to Q5_1, Q8_0, BF16 or F16"
        ));
    }
    let ran_out = message.contains("remaining") || message.contains("failed to fill whole buffer");
    if ran_out && is_whole { Fault::CutShort } else { Fault::Damaged(message.into()) }
}

fn entry(content: &Content, name: &str, info: &TensorInfo, bytes: &[u8]) -> Result<Entry, Fault> {
    let damaged = |what: &str| Fault::Damaged(format!("the tensor `{}` has {what}", name.escape_debug()));
    let (kind, stored_shape) = (info.ggml_dtype, info.shape.dims());
    let values = count(stored_shape).filter(|values| values.is_multiple_of(kind.block_size()));
    let values = values.ok_or_else(|| damaged("a shape that its type cannot have"))?;
    let shape = match content.metadata.get(&format!("{ORIGINAL_SHAPE}{name}")) {
        Some(original) => sizes(original).filter(|shape| count(shape) == Some(values)),
        None => Some(stored_shape.to_vec()),
    };
    let shape = shape.ok_or_else(|| damaged("an original shape of another size"))?;

    let start = content.tensor_data_offset.saturating_add(info.offset) as usize;
    let end = start.saturating_add((values / kind.block_size()).saturating_mul(kind.type_size()));
    if end > bytes.len() {
        return Err(Fault::CutShort);
    }
    if !start.is_multiple_of(2) {
        return Err(damaged("an odd offset"));
    }
    let dtype = match kind {
        GgmlDType::F32 => Some(Dtype::F32),
        GgmlDType::F16 => Some(Dtype::F16),
        GgmlDType::BF16 => Some(Dtype::Bf16),
        blocks => Dtype::GGUF_BLOCKS.contains(&blocks).then_some(Dtype::Gguf(blocks)),
    };
    Ok(Entry { range: start..end, shape, dtype, type_name: format!("GGUF's {kind:?}").replace('K', "_K") })
}

/// The values in a tensor of this shape, unless they are too many to count.
fn count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size))
}

fn sizes(array: &Value) -> Option<Vec<usize>> {
    let size = |value: &Value| match *value {
        Value::I32(size) => size.try_into().ok(),
        Value::I64(size) => size.try_into().ok(),
        _ => value.to_u64().ok()?.try_into().ok(),
    };
    array.to_vec().ok()?.iter().map(size).collect()
}
