//! Reading adapters for a model of one attention layer and one norm. `tests/test_adapters.py` checks their pictures.

use std::io::Write;

use rand_mt::Mt;
use serde_json::{Map, json};

use super::*;
use crate::checkpoint::Alias;
use crate::weights::{Columns, Origin, ProjectionTarget, VectorTarget};

const WIDTH: usize = 16;
const LORA: [(&str, &[usize]); 2] =
    [("blocks.0.q.lora_A.weight", &[2, WIDTH]), ("blocks.0.q.lora_B.weight", &[WIDTH, 2])];

fn targets() -> Targets {
    let whole = |layer: &str| Origin { layer: format!("blocks.0.{layer}"), outputs: WIDTH, rows: 0..WIDTH };
    Targets {
        projections: vec![ProjectionTarget {
            origins: ["q", "k"].map(whole).into(),
            inputs: WIDTH,
            columns: Columns::All,
            in_block: true,
        }],
        vectors: vec![VectorTarget { origins: vec![whole("norm")], parameter: "weight" }],
        skipped: vec!["blocks.0.mlp".into()],
    }
}

fn reader() -> AdapterReader {
    let alias = |name: &str| match ["blocks.0.q", "blocks.0.k"].iter().position(|layer| *layer == name) {
        Some(share) => Alias::share("blocks.0.qk", share, 2),
        None => Alias::whole(name),
    };
    AdapterReader::new(Arc::new(Modules::new("Tiny", &targets(), alias)), vec![targets()], Device::Cpu)
}

/// A safetensors file in which every value is `value`.
fn file(tensors: &[(&str, &[usize])], value: f32) -> Vec<u8> {
    let (mut header, mut end) = (Map::new(), 0);
    for (key, shape) in tensors {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header.insert((*key).into(), json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]}));
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &value.to_le_bytes().repeat(end / 4)].concat()
}

fn open(weights: &[u8], config: Option<&str>) -> AdapterFiles {
    let written =
        |bytes: &[u8]| tempfile::tempfile().and_then(|mut file| file.write_all(bytes).map(|()| file)).unwrap();
    AdapterFiles { weights: written(weights), config: config.map(|text| written(text.as_bytes())) }
}

fn refusal(weights: &[u8], config: Option<&str>) -> String {
    reader().read(&open(weights, config)).err().expect("the adapter is refused").to_string()
}

#[test]
fn a_file_that_is_no_whole_adapter_is_refused_with_the_cause() {
    let whole = file(&LORA, 1.0);
    let cases: [(&[u8], &str); 8] = [
        (&file(&[LORA[0], LORA[1], ("blocks.0.q.alpha", &[])], 1e30), "overflow"),
        (b"", "empty"),
        (&whole[..5], "cut short"),
        (&whole[..40], "cut short"),
        (&whole[..whole.len() - 1], "cut short"),
        (b"PK\x03\x04 and so on", "pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (&file(&LORA, f32::NAN), "NaN"),
    ];
    for (bytes, cause) in cases {
        assert!(refusal(bytes, None).contains(cause), "{cause}: {}", refusal(bytes, None));
    }
}

#[test]
fn a_key_that_cannot_be_honoured_is_refused_by_name() {
    let cases: [(&str, &[usize], &str); 9] = [
        ("blocks.1.q.diff", &[WIDTH, WIDTH], "does not have"),
        ("blocks.0.k.diff", &[WIDTH, 8], "needs [16, 16]"),
        ("blocks.0.k.lora_down.weight", &[2, WIDTH], "other half"),
        ("blocks.0.k.lokr_w1", &[2, 2], "other factor"),
        ("blocks.0.k.diff_b", &[WIDTH], "a bias"),
        ("blocks.0.q.lora_A.second.weight", &[2, WIDTH], "same layer"),
        ("lora_unet_blocks_0_qk.diff", &[2 * WIDTH, WIDTH], "same layer"),
        ("blocks.0.q.dora_scale", &[WIDTH, 1], "DoRA"),
        ("blocks.0.k.hada_w1_a", &[WIDTH, 2], "LoHa"),
    ];
    for (key, shape, cause) in cases {
        let message = refusal(&file(&[LORA[0], LORA[1], (key, shape)], 1.0), None);
        assert!(message.contains(key) && message.contains(cause), "{message}");
    }
    assert!(refusal(&file(&[("blocks.0.q.weight", &[WIDTH, WIDTH])], 1.0), None).contains("--transformer"));
    assert!(refusal(&file(&LORA, 1.0), Some(r#"{"init_lora_weights": "pissa_niter_4"}"#)).contains("pissa"));
}

#[test]
fn unused_keys_are_reported_unless_the_model_skips_their_layer() {
    let unused: [(&str, &[usize]); 3] =
        [("lora_te_x.alpha", &[]), ("step\ncount", &[1]), ("blocks.0.mlp.up.diff", &[1, 1])];
    let warnings = reader().inspect(&open(&file(&[&LORA[..], &unused].concat(), 1.0), None)).unwrap().warnings;
    assert!(warnings.len() == 2 && warnings[0].contains("`lora_te_x.alpha`"), "{warnings:?}");
    assert!(warnings[1].contains(r"1 in all, such as `step\ncount`"), "{warnings:?}");
}

#[test]
fn a_layer_under_both_its_names_is_changed_once() {
    let split = [LORA[0], LORA[1], ("blocks.0.k.diff", &[WIDTH, WIDTH])];
    let both = [&split[..], &[("blocks.0.qk.diff", &[2 * WIDTH, WIDTH])]].concat();
    let [split, both] = [&split[..], &both].map(|tensors| open(&file(tensors, 1.0), None));
    assert_eq!(reader().read(&both).unwrap().values[..], reader().read(&split).unwrap().values[..]);
    assert!(reader().inspect(&both).unwrap().warnings[0].contains("`blocks.0.qk.diff`"));
}

#[test]
fn a_tokens_activations_are_those_of_all_the_changes_to_a_projection() {
    let width =
        |tensors: &[(&str, &[usize])]| reader().inspect(&open(&file(tensors, 1.0), None)).unwrap().token_bytes / 4;
    assert_eq!(width(&LORA), 8, "the padded rank");
    assert_eq!(width(&[LORA[0], LORA[1], ("blocks.0.k.diff", &[WIDTH, WIDTH])]), 8 + 16);
    assert_eq!(width(&[("blocks.0.k.lokr_w1", &[4, 4]), ("blocks.0.k.lokr_w2", &[4, 4])]), 4 * 8, "four padded runs");
    assert_eq!(reader().dense_token_bytes(), 4 * 16);
}

#[test]
fn a_peft_file_without_its_config_gets_a_warning() {
    let keys = LORA.map(|(key, _)| format!("base_model.model.{key}"));
    let bytes = file(&[(&keys[0], LORA[0].1), (&keys[1], LORA[1].1)], 1.0);
    let warnings = |config| reader().inspect(&open(&bytes, config)).unwrap().warnings.len();
    assert_eq!([warnings(None), warnings(Some("{}"))], [1, 0]);
    assert_eq!(Alphas::new(None, Some("{}")).unwrap().factor("blocks.0.q", 4, None), 1.0);
}

#[test]
fn the_first_pattern_that_matches_gives_alpha() {
    let config =
        r#"{"lora_alpha": 6, "use_rslora": true, "alpha_pattern": {"ks.0.q": 1, "\\d.q": 2, "blocks.0.q": 3}}"#;
    let alphas = Alphas::new(Some(config.as_bytes()), None).unwrap();
    assert_eq!(["blocks.0.q", "blocks.0.k"].map(|layer| alphas.factor(layer, 4, None)), [1.0, 3.0]);
    assert_eq!(Alphas::default().factor("blocks.0.q", 4, None), 1.0);
    assert_eq!(Alphas::default().factor("blocks.0.q", 4, Some(1.0)), 0.25);
}

#[test]
fn the_digest_covers_the_weights_and_the_config() {
    let digest = |value, config| reader().read(&open(&file(&LORA, value), config)).unwrap().digest;
    assert_eq!(digest(1.0, None), digest(1.0, None));
    assert!(digest(1.0, None) != digest(2.0, None) && digest(1.0, None) != digest(1.0, Some("{}")));
}

/// Each case is a sound file of random keys and shapes, with up to two bytes of its header changed.
#[test]
fn no_header_causes_a_panic() {
    let (reader, mut random, mut accepted) = (reader(), Mt::new(1), 0);
    let mut below = |bound: usize| random.next_u32() as usize % bound;
    let forms: [&[(&str, &[usize])]; 4] = [
        &[("lora_A.weight", &[3, WIDTH]), ("lora_B.weight", &[WIDTH, 3]), ("alpha", &[])],
        &[("lokr_w1", &[4, 2]), ("lokr_w2_a", &[4, 1]), ("lokr_w2_b", &[1, 8]), ("alpha", &[1])],
        &[("lokr_w1", &[16, 16]), ("lokr_w2", &[2, 1])],
        &[("diff", &[WIDTH])],
    ];
    for _ in 0..4000 {
        let module = ["blocks.0.q", "blocks.0.qk", "transformer.blocks.0.k", "blocks.0.norm"][below(4)];
        let mut tensors = Vec::new();
        for (role, shape) in forms[below(4)] {
            let other: Vec<_> = (0..below(4)).map(|_| [0, 1, 2, 4, 8, 16, 32][below(7)]).collect();
            tensors.push((format!("{module}.{role}"), if below(6) == 0 { other } else { shape.to_vec() }));
        }
        let mut bytes = file(&tensors.iter().map(|(key, shape)| (&key[..], &shape[..])).collect::<Vec<_>>(), 0.5);
        let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        (0..below(3)).for_each(|_| bytes[below(header)] = b"0123456789,[]\"FI\xff\0"[below(18)]);
        let files = open(&bytes, None);
        let (inspected, read) = (reader.inspect(&files), reader.read(&files));
        assert_eq!(inspected.ok().map(|info| info.bytes), read.as_ref().ok().map(|adapter| adapter.bytes));
        accepted += usize::from(read.is_ok());
    }
    assert!((100..2000).contains(&accepted), "{accepted} cases were accepted");
}
