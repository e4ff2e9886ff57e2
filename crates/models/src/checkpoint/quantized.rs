//! The tensors that ComfyUI and others put beside a quantised weight, and what they make of its bytes.
//!
//! Every layer is judged on its own, since files mix formats. Anything unknown beside a quantised weight is refused: read
//! without it, the weight would be wrong.

use std::collections::BTreeMap;
use std::ops::Bound;

use omni_backend::{Dtype, StoredScales};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::tensors::{Decoded, Stored, Tensors};

/// A weight's scale, under its old name and its new one.
const WEIGHT_SCALES: [&str; 2] = ["scale_weight", "weight_scale"];
/// These are for rounding a layer's input. Omni does that only with `--quantization`, and then by scales of its own.
const INPUT_SCALES: [&str; 2] = ["scale_input", "input_scale"];
/// A layer's [`Description`], as the bytes of its JSON.
const DESCRIPTION: &str = "comfy_quant";
/// The key of a file's metadata that has the descriptions of all its layers.
const ALL_DESCRIPTIONS: &str = "_quantization_metadata";

/// Formats that are not implemented, by the end of a tensor's name that gives each away.
const REFUSED: [(&str, &str); 6] = [
    (".quant_state.bitsandbytes__nf4", "bitsandbytes' NF4"),
    (".quant_state.bitsandbytes__fp4", "bitsandbytes' FP4"),
    (".weight_scale_2", "NVFP4"),
    (".wscales", "Nunchaku's SVDQuant"),
    (".qzeros", "AWQ or GPTQ"),
    (".qweight", "Nunchaku's SVDQuant, or a format like it"),
];

const USE_ANOTHER: &str = "use a file in bf16, FP8, INT8 or GGUF";

/// What ComfyUI says about one layer.
#[derive(Clone, Default, Deserialize)]
struct Description {
    format: Option<String>,
    convrot: Option<bool>,
    convrot_groupsize: Option<usize>,
    /// ComfyUI also looks here for a setting that is absent above.
    params: Option<Box<Self>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Description {
    /// Its other keys that are known to leave the weight's values as they are.
    const INERT: [&str; 4] = ["full_precision_matrix_mult", "per_row", "orig_dtype", "orig_shape"];
}

/// Whether a tensor only says how to read a layer's weight or input.
pub(super) fn is_companion(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    WEIGHT_SCALES.contains(&last) || INPUT_SCALES.contains(&last) || last == DESCRIPTION
}

/// The quantisation of one network's tensors.
pub(super) struct Quantized {
    /// What the files' metadata says, by layer.
    descriptions: BTreeMap<String, Description>,
}

impl Quantized {
    /// Refuses the formats that show in the names of `tensors`. The metadata may or may not have `prefix` before them.
    pub fn new(tensors: &Tensors, prefix: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct All {
            layers: BTreeMap<String, Description>,
        }

        for (mark, format) in REFUSED {
            if let Some(name) = tensors.keys().find(|name| name.ends_with(mark)) {
                return Err(format!(
                    "these weights are in {format} (`{name}`), which Omni does not read; {USE_ANOTHER}"
                ));
            }
        }
        let texts: BTreeMap<_, _> = tensors
            .values()
            .filter_map(|Stored { file, .. }| Some((&file.path, file.metadata.get(ALL_DESCRIPTIONS)?)))
            .collect();
        let mut descriptions = BTreeMap::new();
        for text in texts.values() {
            let All { layers } = serde_json::from_str(text)
                .map_err(|error| format!("its `{ALL_DESCRIPTIONS}` cannot be read ({error}); {USE_ANOTHER}"))?;
            let unprefixed = |(layer, own): (String, _)| (layer.strip_prefix(prefix).unwrap_or(&layer).to_owned(), own);
            descriptions.extend(layers.into_iter().map(unprefixed));
        }
        Ok(Self { descriptions })
    }

    /// How to read the tensor `name`, which is among `tensors`. An error is the rest of a sentence about that tensor.
    pub fn decode<'a>(&self, tensors: &'a Tensors, name: &str) -> Result<Decoded<'a>, String> {
        let stored = &tensors[name];
        let layer = name.strip_suffix(".weight");
        let beside = |last: &str| tensors.get(&format!("{}.{last}", layer?));
        let description = match beside(DESCRIPTION) {
            Some(json) => serde_json::from_slice(json.bytes())
                .map_err(|error| format!("has a `{DESCRIPTION}` that cannot be read ({error}); {USE_ANOTHER}"))?,
            None => layer.and_then(|layer| self.descriptions.get(layer)).cloned().unwrap_or_default(),
        };
        let dtype = described_type(stored, &description)?;
        let scales = WEIGHT_SCALES.into_iter().find_map(beside).map(|scales| scales_of(stored, scales)).transpose()?;
        if scales.is_none() && matches!(dtype, Dtype::I8 | Dtype::RotatedI8 { .. }) {
            return Err(format!(
                "is I8 and has no `weight_scale`, which is a format that Omni does not know; {USE_ANOTHER}"
            ));
        }
        if let Some(other) = layer.filter(|_| stored.float_type().is_none()).and_then(|layer| stranger(tensors, layer))
        {
            return Err(format!("is quantised in a format that Omni does not know, with `{other}`; {USE_ANOTHER}"));
        }
        Ok(Decoded { stored, dtype, scales })
    }
}

/// The type of a weight that is described so.
fn described_type(stored: &Stored, description: &Description) -> Result<Dtype, String> {
    let Stored { entry, .. } = stored;
    let stated = match description.format.as_deref() {
        None => None,
        Some("float8_e4m3fn") => Some(Dtype::E4m3),
        Some("float8_e5m2") => Some(Dtype::E5m2),
        Some("int8_tensorwise") => Some(Dtype::I8),
        Some(other) => return Err(format!("is in the format `{other}`, which Omni does not read; {USE_ANOTHER}")),
    };
    let levels = || [description].into_iter().chain(description.params.as_deref());
    if let Some(key) =
        levels().flat_map(|own| own.others.keys()).find(|key| !Description::INERT.contains(&key.as_str()))
    {
        return Err(format!("is quantised with the setting `{key}`, which Omni does not know; {USE_ANOTHER}"));
    }
    // Some tools store FP8 as plain bytes.
    let dtype = entry.dtype.or(stated.filter(|&stated| stated != Dtype::I8 && entry.type_name == "U8"));
    let dtype = dtype.ok_or_else(|| format!("is {}, which Omni does not read; {USE_ANOTHER}", entry.type_name))?;
    if levels().find_map(|own| own.convrot) != Some(true) {
        return Ok(dtype);
    }
    let group = levels().find_map(|own| own.convrot_groupsize).unwrap_or(256);
    let fits =
        Dtype::ROTATED_GROUPS.contains(&group) && matches!(entry.shape[..], [_, cols] if cols.is_multiple_of(group));
    if dtype == Dtype::I8 && fits {
        return Ok(Dtype::RotatedI8 { group });
    }
    Err(format!(
        "is {} {:?} with a `convrot_groupsize` of {group}, and Omni reads only I8 whose rows are groups of one of {:?}; \
         use a file without `convrot`",
        entry.type_name,
        entry.shape,
        Dtype::ROTATED_GROUPS
    ))
}

/// A weight's `scales`, of which there must be one, or one for each row.
fn scales_of<'a>(weight: &Stored, scales: &'a Stored) -> Result<StoredScales<'a>, String> {
    let (shape, count) = (&weight.entry.shape, scales.entry.shape.iter().product::<usize>());
    let is_for_rows = shape.len() > 1 && scales.entry.shape.first() == Some(&shape[0]) && count == shape[0];
    match scales.float_type() {
        Some(dtype) if count == 1 || is_for_rows => {
            let values_each = shape.iter().product::<usize>() / count.max(1);
            Ok(StoredScales { bytes: scales.bytes(), dtype, values_each })
        }
        _ => Err(format!(
            "has {} scales of shape {:?}, and Omni reads only one float for a tensor or for each row; {USE_ANOTHER}",
            scales.entry.type_name, scales.entry.shape
        )),
    }
}

/// A tensor of `layer` whose purpose is unknown, such as a zero point.
fn stranger<'a>(tensors: &'a Tensors, layer: &str) -> Option<&'a String> {
    let prefix = format!("{layer}.");
    let from_prefix = tensors.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
    let mut own = from_prefix.map(|(name, _)| name).take_while(|name| name.starts_with(&prefix));
    own.find(|name| !matches!(&name[prefix.len()..], "weight" | "bias") && !is_companion(name))
}
