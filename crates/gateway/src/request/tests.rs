use omni_core::Defaults;
use serde_json::{Value, json};

use super::*;

const fn size(width: u32, height: u32) -> Size {
    Size { width, height }
}

pub fn z_image() -> Offer {
    let defaults = Defaults { size: size(1024, 768), steps: 50, guidance_scale: 4.0, negative_prompt: " " };
    let model = ModelInfo {
        shape: Default::default(),
        family: "test",
        size_multiple: 16,
        max_size: size(32768, 8192),
        max_prompt_tokens: 512,
        guidance: GuidanceKind::GuidanceScale,
        takes_cfg_options: true,
        defaults,
    };
    Offer {
        names: vec!["ours".into()],
        model,
        device: Device::Cpu,
        parallel: DiffusionParallelConfig::SINGLE,
        max_pixels: 2048 * 2048,
    }
}

pub fn qwen_image() -> Offer {
    let offer = z_image();
    Offer {
        model: ModelInfo { guidance: GuidanceKind::TrueCfgScale, takes_cfg_options: false, ..offer.model },
        ..offer
    }
}

fn plan(fields: Value) -> Result<Plan, Error> {
    plan_for(&z_image(), fields)
}

/// Plans a request with these fields and a prompt.
fn plan_for(offer: &Offer, mut fields: Value) -> Result<Plan, Error> {
    fields.as_object_mut().unwrap().entry("prompt").or_insert("a red kettle".into());
    offer.plan(Uuid::nil(), serde_json::from_value(fields).unwrap())
}

fn job(fields: Value) -> Job {
    plan(fields).unwrap().jobs.remove(0).0
}

#[test]
fn omitted_and_null_fields_take_the_models_defaults() {
    let job = job(json!({"size": null, "guidance_scale": null, "lora": null, "quality": "hd"}));
    assert_eq!((job.size, job.steps), (size(1024, 768), 50));
    let guidance = Guidance { scale: 4.0, negative_prompt: " ".into(), truncation: 1.0, normalization: None };
    assert_eq!(job.guidance, Some(guidance));
    assert!(job.seed <= u32::MAX.into());
}

#[test]
fn zero_and_empty_are_values() {
    assert_eq!(job(json!({"guidance_scale": 0})).guidance, None);
    assert_eq!(job(json!({"seed": 0})).seed, 0);
    let guidance = job(json!({"negative_prompt": "", "extra_params": {"cfg_truncation": 0}})).guidance.unwrap();
    assert_eq!((guidance.negative_prompt.as_str(), guidance.truncation), ("", 0.0));
}

#[test]
fn each_model_reads_its_own_scale() {
    let scale = |offer: Offer, fields| Some(plan_for(&offer, fields).unwrap().jobs.remove(0).0.guidance?.scale);
    assert_eq!(scale(z_image(), json!({"guidance_scale": 1, "true_cfg_scale": 7})), Some(1.0));
    assert_eq!(scale(qwen_image(), json!({"guidance_scale": 0})), Some(4.0));
    assert_eq!(scale(qwen_image(), json!({"true_cfg_scale": 1.5})), Some(1.5));
    assert_eq!([0, 1].map(|off| scale(qwen_image(), json!({"true_cfg_scale": off}))), [None, None]);
}

#[test]
fn an_option_that_the_model_lacks_is_refused_unless_it_changes_nothing() {
    let outcome = |options| plan_for(&qwen_image(), json!({"extra_params": options}));
    assert!(outcome(json!({"cfg_truncation": 1, "cfg_normalization": false})).is_ok());
    assert_eq!(outcome(json!({"cfg_truncation": 0.5})).unwrap_err().field(), Some("extra_params.cfg_truncation"));
    assert_eq!(
        outcome(json!({"cfg_normalization": true})).unwrap_err().field(),
        Some("extra_params.cfg_normalization")
    );
}

#[test]
fn hints_reach_the_plan() {
    let hints = plan(json!({"priority": -3, "deadline_ms": 1500, "partial_images": 2})).unwrap().hints;
    assert_eq!(hints, Hints { priority: -3, deadline: Some(Duration::from_millis(1500)), previews: 2 });
}

#[test]
fn normalization_is_a_switch_or_a_factor() {
    let cases = [(json!(true), Some(1.0)), (json!(false), None), (json!(0), None), (json!(1.5), Some(1.5))];
    for (given, meant) in cases {
        let guidance = job(json!({"extra_params": {"cfg_normalization": given}})).guidance.unwrap();
        assert_eq!(guidance.normalization, meant);
    }
}

#[test]
fn any_size_is_drawn_at_the_next_multiple() {
    for spelling in ["1920x1080", "1920X1080", " 1920 × 1080 "] {
        let plan = plan(json!({"size": spelling})).unwrap();
        assert_eq!((plan.size, plan.jobs[0].0.size), (size(1920, 1080), size(1920, 1088)));
    }
    assert_eq!(job(json!({"size": "Auto"})).size, size(1024, 768));
}

#[test]
fn seeds_count_up_and_wrap_as_in_torch() {
    let seeds = |first: Value| -> Vec<_> {
        plan(json!({"n": 2, "seed": first})).unwrap().jobs.iter().map(|(job, shown)| (job.seed, *shown)).collect()
    };
    assert_eq!(seeds(json!(7)), [(7, 7), (8, 8)]);
    assert_eq!(seeds(json!(-1)), [(u64::MAX, -1), (0, 0)]);
    assert_eq!(seeds(json!(u64::MAX)), [(u64::MAX, u64::MAX.into()), (0, 0)]);
}

#[test]
fn a_whole_float_is_an_integer() {
    let plan = plan(json!({"n": 2.0, "num_inference_steps": 3.0, "seed": 1e19, "priority": -1.0})).unwrap();
    let (job, _) = &plan.jobs[0];
    assert_eq!((plan.jobs.len(), job.steps, job.seed, plan.hints.priority), (2, 3, 10_u64.pow(19), -1));
}

#[test]
fn the_model_has_its_names_and_default() {
    assert!(plan(json!({"model": "ours"})).is_ok() && plan(json!({"model": "default"})).is_ok());
    assert!(plan(json!({"model": "theirs"})).unwrap_err().to_string().ends_with("one of: ours"));
}

#[test]
fn a_prompt_is_measured_in_characters() {
    assert!(plan(json!({"prompt": "猫".repeat(MAX_PROMPT_CHARS)})).is_ok());
    assert!(plan(json!({"prompt": "a".repeat(MAX_PROMPT_CHARS + 1)})).is_err());
}

#[test]
fn a_refusal_names_its_field() {
    let bad_sizes = ["", "512", "0x0", "15x64", "-16x16", "16x16x16", "2049x2048", "16x8193", "99999999999x16"];
    let cases = bad_sizes.map(|size| ("size", json!({"size": size}))).into_iter().chain([
        ("size", json!({"size": "16384x16", "output_format": "webp"})),
        ("prompt", json!({"prompt": " \n"})),
        ("prompt", json!({"prompt": null})),
        ("n", json!({"n": 0})),
        ("n", json!({"n": 11})),
        ("num_inference_steps", json!({"num_inference_steps": 0})),
        ("num_inference_steps", json!({"num_inference_steps": 201})),
        ("guidance_scale", json!({"guidance_scale": -1})),
        ("guidance_scale", json!({"guidance_scale": 1e300})),
        ("generator_device", json!({"generator_device": "cuda"})),
        ("output_format", json!({"output_format": "gif"})),
        ("output_compression", json!({"output_compression": 101})),
        ("extra_params.cfg_truncation", json!({"extra_params": {"cfg_truncation": -0.1}})),
        ("lora", json!({"lora": {"name": "style"}})),
    ]);
    for (expected, fields) in cases {
        let outcome = plan(fields.clone());
        assert!(matches!(&outcome, Err(Error::Invalid { field, .. }) if field == expected), "{fields}: {outcome:?}");
    }
}
