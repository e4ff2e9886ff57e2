//! The header of an adapter's safetensors file.
//!
//! The file is never mapped, as a checkpoint's are: it may be replaced while a server runs, and reading a map of a file
//! that has been cut short kills the process.

use std::fs::File;

use omni_backend::Dtype;
use safetensors::Dtype as Stored;
use safetensors::tensor::{Metadata, TensorInfo};

use super::keys::quoted;
use super::recipe::Recipe;
use super::{BadAdapter, Outcome};

const LARGEST_FILE: u64 = 16 << 30;
const LARGEST_HEADER: usize = 16 << 20;
/// The bytes at the start of a file that state its header's length.
const PREFIX: usize = size_of::<u64>();
const FETCH_AGAIN: &str = "download or copy it again";

/// How other kinds of file start, and what to say about each.
const OTHER_FILES: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a PyTorch pickle or a zip archive; use the adapter's .safetensors file"),
    (b"GGUF", "in GGUF; use the adapter's .safetensors file, or pass a whole model to --transformer"),
    (b"version ", "a Git LFS pointer; run `git lfs pull`"),
    (b"<!", "a web page; download the adapter itself"),
];

/// Fills a buffer from an offset in the file. It is only asked for bytes within the file's length.
pub(super) type Read<'a> = &'a dyn Fn(usize, &mut [u8]) -> Outcome<()>;

/// The length of a file that is not too large to be an adapter.
pub(super) fn length(file: &File) -> Outcome<usize> {
    match file.metadata()?.len() {
        length @ ..=LARGEST_FILE => Ok(length as usize),
        _ => Err(BadAdapter("the file is over the limit of 16 GiB; pass a whole model to --transformer".into())),
    }
}

pub(super) struct Header<'a> {
    metadata: Metadata,
    /// Where the tensors' values start.
    data: usize,
    read: Read<'a>,
}

impl<'a> Header<'a> {
    pub fn new(length: usize, read: Read<'a>) -> Outcome<Self> {
        let refuse = |what: &str| Err(BadAdapter(format!("the file is {what}")));
        let cut_short = || refuse(&format!("cut short: it has only {length} bytes; {FETCH_AGAIN}"));
        let mut prefix = [0; PREFIX];
        match length {
            0 => return refuse(&format!("empty; {FETCH_AGAIN}")),
            1..PREFIX => return cut_short(),
            _ => read(0, &mut prefix)?,
        }
        let header = u64::from_le_bytes(prefix) as usize;
        if header > LARGEST_HEADER {
            let known = OTHER_FILES.iter().find(|(start, _)| prefix.starts_with(start));
            return refuse(
                known.map_or("not in the safetensors format; use the adapter's .safetensors file", |kind| kind.1),
            );
        }
        if header > length - PREFIX {
            return cut_short();
        }
        let (mut json, data) = (vec![0; header], PREFIX + header);
        read(PREFIX, &mut json)?;
        match serde_json::from_slice::<Metadata>(&json) {
            Ok(metadata) if metadata.data_len() == length - data => Ok(Self { metadata, data, read }),
            Ok(metadata) if metadata.data_len() > length - data => cut_short(),
            Ok(_) => refuse(&format!("damaged: it is longer than its header lists; {FETCH_AGAIN}")),
            Err(error) => refuse(&format!("damaged ({}); {FETCH_AGAIN}", error.to_string().escape_debug())),
        }
    }

    /// The tensors' names, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys = self.metadata.offset_keys();
        keys.sort();
        keys
    }

    /// PEFT's settings, as diffusers saves them in the header.
    pub fn peft_metadata(&self) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get("lora_adapter_metadata").map(String::as_str)
    }

    fn info(&self, key: &str) -> &TensorInfo {
        self.metadata.info(key).expect("the key is one of the header's")
    }

    /// The tensor `key`, which is a matrix or a vector. A vector is one column.
    pub fn matrix(&self, key: &str) -> Outcome<Recipe> {
        let info = self.info(key);
        let dtype = match info.dtype {
            Stored::F32 => Dtype::F32,
            Stored::F16 => Dtype::F16,
            Stored::BF16 => Dtype::Bf16,
            other => return Err(BadAdapter(format!("{} is {other}; use an adapter in f32, f16 or bf16", quoted(key)))),
        };
        let shape = match info.shape[..] {
            [rows] if rows > 0 => [rows, 1],
            [rows, cols] if rows > 0 && cols > 0 => [rows, cols],
            _ => return Err(super::changes::misshapen(key, &info.shape, "a matrix or a vector")),
        };
        Ok(Recipe::stored(key, self.data + info.data_offsets.0, dtype, shape))
    }

    /// The tensor `key`, which is one number.
    pub fn scalar(&self, key: &str) -> Outcome<f64> {
        let (info, mut bytes) = (self.info(key), [0; 8]);
        let (start, end) = info.data_offsets;
        if info.shape.iter().any(|&side| side != 1) {
            return Err(super::changes::misshapen(key, &info.shape, "one number"));
        }
        (self.read)(self.data + start, &mut bytes[..end - start])?;
        let float = |dtype: Dtype| {
            let mut value = [0.0];
            dtype.decode(&bytes, 0, 1.0, &mut value);
            f64::from(value[0])
        };
        Ok(match info.dtype {
            Stored::F64 => f64::from_le_bytes(bytes),
            Stored::F32 => float(Dtype::F32),
            Stored::F16 => float(Dtype::F16),
            Stored::BF16 => float(Dtype::Bf16),
            Stored::I64 => i64::from_le_bytes(bytes) as f64,
            Stored::I32 => f64::from(i64::from_le_bytes(bytes) as i32),
            other => return Err(BadAdapter(format!("{} is {other}; save it as an f32", quoted(key)))),
        })
    }
}
