//! Damaged copies of small files, from a fixed seed. Each is refused, or can be read to its last value without a panic.

use std::io::Cursor;

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use rand_mt::Mt;
use safetensors::tensor::TensorView;

use super::contents::Contents;
use super::header::{Fault, Header};
use super::quantized::Quantized;
use super::source::matrix_shape;
use super::tensors;

const ROUNDS: usize = 3000;

fn gguf(alignment_key: &str, alignment: Value) -> Vec<u8> {
    let values = Tensor::arange(0f32, 512.0, &Device::Cpu).unwrap().reshape((2, 256)).unwrap();
    let [a, b, c] =
        [GgmlDType::Q4K, GgmlDType::Q5_0, GgmlDType::F16].map(|kind| QTensor::quantize(&values, kind).unwrap());
    let shape = Value::Array(vec![Value::I32(16), Value::I32(32)]);
    let metadata =
        [(alignment_key, &alignment), ("comfy.gguf.orig_shape.b", &shape), ("name", &Value::String("x".into()))];
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(&mut file, &metadata, &[("a.weight", &a), ("b", &b), ("c", &c)]).unwrap();
    file.into_inner()
}

fn safetensors() -> Vec<u8> {
    use safetensors::Dtype::{BF16, F8_E4M3, F32, I8, U8};
    let description = br#"{"format":"int8_tensorwise","convrot":true,"convrot_groupsize":16}"#;
    let tensors = [
        ("a.weight", I8, vec![2, 32], &[3; 64][..]),
        ("a.weight_scale", F32, vec![2, 1], &[0; 8]),
        ("a.comfy_quant", U8, vec![description.len()], description),
        ("b.weight", F8_E4M3, vec![4, 8], &[9; 32]),
        ("b.scale_weight", BF16, vec![], &[0; 2]),
    ];
    let views = tensors.map(|(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape, bytes).unwrap()));
    let metadata = [("_quantization_metadata".into(), r#"{"layers":{"b":{"format":"float8_e4m3fn"}}}"#.into())];
    safetensors::serialize(views, Some(metadata.into())).unwrap()
}

/// Changes a few bytes among the first `reach`: to anything, to another digit, or to the extremes of a count.
fn damage(bytes: &mut [u8], reach: usize, random: &mut Mt) {
    for _ in 0..=random.next_u32() % 3 {
        let (at, choice, byte) = (random.next_u32() as usize % reach, random.next_u32() % 4, random.next_u32() as u8);
        let run = &mut bytes[at..reach.min(at + 1 + usize::from(byte % 8))];
        match choice {
            0 => run[0] = byte,
            1 if run[0].is_ascii_digit() => run[0] = b'0' + byte % 10,
            1 => run[0] ^= 1 << (byte % 8),
            2 => run.fill(0),
            _ => run.fill(0xff),
        }
    }
}

/// Reads every value of every tensor that can be decoded, and returns how many those tensors are.
fn read_all(bytes: &[u8], file: &std::path::Path) -> usize {
    if Header::read(bytes).is_err() {
        return 0;
    }
    std::fs::write(file, bytes).unwrap();
    let tensors = tensors::map(&[file.into()]).unwrap();
    Contents::of(&tensors).describe(file);
    let Ok(quantized) = Quantized::new(&tensors, "") else { return 0 };
    let decoded = tensors.keys().filter_map(|name| quantized.decode(&tensors, name).ok());
    // No network asks for a tensor without values, whose other dimensions could be anything.
    let read = decoded.filter(|decoded| !decoded.stored.bytes().is_empty()).inspect(|decoded| {
        let shape = &decoded.stored.entry.shape;
        let ([rows, cols], matrix) = (matrix_shape(shape), decoded.matrix(shape));
        (0..rows).for_each(|row| matrix.read_row(row, &mut vec![0f32; cols]));
    });
    read.count()
}

#[test]
fn no_damage_to_a_header_causes_a_panic() {
    let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), Mt::new(0));
    for (sound, tensors) in [(gguf("general.alignment", Value::U32(32)), 3), (safetensors(), 4)] {
        assert_eq!(read_all(&sound, file.path()), tensors);
        let first_value = Header::read(&sound).unwrap().tensors.values().map(|entry| entry.range.start).min().unwrap();
        // In safetensors, the descriptions of layers lie among the values.
        let reach = if sound.starts_with(b"GGUF") { first_value } else { sound.len() };
        let mut survivors = 0;
        for _ in 0..ROUNDS {
            let mut bytes = sound.clone();
            damage(&mut bytes, reach, &mut random);
            survivors += usize::from(read_all(&bytes, file.path()) > 0);
        }
        assert!((ROUNDS / 50..ROUNDS * 49 / 50).contains(&survivors), "{survivors} damaged files were read");
    }
}

#[test]
fn a_file_is_known_to_be_cut_short_wherever_it_ends() {
    for sound in [gguf("general.alignment", Value::U32(32)), safetensors()] {
        let last_value = Header::read(&sound).unwrap().tensors.values().map(|entry| entry.range.end).max().unwrap();
        for length in 0..last_value {
            assert_eq!(Header::read(&sound[..length]).unwrap_err(), Fault::CutShort, "at {length}");
        }
    }
}

#[test]
fn an_alignment_of_zero_is_refused_in_every_type() {
    for key in ["general.alignment", "general.alignment\0"] {
        for zero in [Value::U8(0), Value::I8(0), Value::U16(0), Value::I16(0), Value::U32(0), Value::I32(0)] {
            assert!(matches!(Header::read(&gguf(key, zero)), Err(Fault::Damaged(how)) if how.contains("alignment")));
        }
    }
}

#[test]
fn offsets_whose_sum_overflows_to_the_files_length_are_refused() {
    const EACH: u64 = 1 << 60;
    let entry = |index: u64| {
        let (start, size) = (index * EACH, if index == 15 { EACH - 8 } else { EACH });
        format!(r#""{index}":{{"dtype":"U8","shape":[{size}],"data_offsets":[{start},{}]}}"#, start + size)
    };
    let json = format!("{{{}}}", (0..16).map(entry).collect::<Vec<_>>().join(","));
    let bytes = [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    assert_eq!(Header::read(&bytes).unwrap_err(), Fault::CutShort);
}
