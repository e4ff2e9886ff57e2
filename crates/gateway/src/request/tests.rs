use omni_core::{Defaults, Guidance, GuidanceKind, ImageUse};
use serde_json::{Value, json};

use super::*;

const fn size(width: u32, height: u32) -> Size {
    Size { width, height }
}

pub fn z_image() -> Offer {
    let defaults = Defaults {
        size: size(1024, 768),
        steps: 50,
        guidance_scale: 4.0,
        embedded_guidance: None,
        negative_prompt: " ",
    };
    let model = ModelInfo {
        shape: omni_core::ModelShape { main_blocks: 30, ..Default::default() },
        family: "test",
        size_multiple: 16,
        max_size: size(32768, 8192),
        max_prompt_tokens: 512,
        guidance: GuidanceKind::GuidanceScale,
        takes_cfg_options: true,
        images: ImageUse::Start,
        sampler: Sampler::Euler,
        sigma_spacing: SigmaSpacing::Shifted,
        defaults,
    };
    Offer {
        names: vec!["ours".into()],
        model,
        device: Device::Cpu,
        parallel: DiffusionParallelConfig::SINGLE,
        max_pixels: 2048 * 2048,
        adapters: None,
        launch_settings: Vec::new(),
    }
}

pub fn qwen_image() -> Offer {
    let offer = z_image();
    Offer {
        model: ModelInfo { guidance: GuidanceKind::TrueCfgScale, takes_cfg_options: false, ..offer.model },
        ..offer
    }
}

fn validate(fields: Value) -> Result<ValidRequest, Error> {
    validate_for(&z_image(), fields)
}

fn validate_for(offer: &Offer, fields: Value) -> Result<ValidRequest, Error> {
    offer.validate(Uuid::nil(), read(fields)?)
}

/// Reads a body with these fields and a prompt.
fn read(mut fields: Value) -> Result<RequestFields, Error> {
    fields.as_object_mut().unwrap().entry("prompt").or_insert("a red kettle".into());
    RequestFields::from_json(fields.to_string().as_bytes())
}

fn job(fields: Value) -> Job {
    validate(fields).unwrap().jobs.remove(0).0
}

/// The fields that a request's warnings name.
fn warned(request: Result<ValidRequest, Error>) -> Vec<String> {
    request.unwrap().warnings.iter().map(|warning| warning.field().unwrap().into()).collect()
}

fn with_defaults(defaults: Value, fields: Value) -> ValidRequest {
    let defaults = RequestFields::from_defaults(&defaults.to_string()).unwrap();
    z_image().validate(Uuid::nil(), read(fields).unwrap().with_defaults(&defaults)).unwrap()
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
fn guidance_may_be_embedded_start_at_one_or_be_distilled_away() {
    let outcome = |guidance, embedded_guidance, fields| {
        let mut offer = qwen_image();
        offer.model.guidance = guidance;
        offer.model.defaults = Defaults { guidance_scale: 1.0, embedded_guidance, ..offer.model.defaults };
        let request = validate_for(&offer, fields).unwrap();
        let job = request.job();
        (job.embedded_guidance, job.guidance.as_ref().map(|guidance| guidance.scale), request.warnings.len())
    };
    let (both, fog) = (json!({"guidance_scale": 2, "true_cfg_scale": 3}), json!({"negative_prompt": "fog"}));
    assert_eq!(outcome(GuidanceKind::TrueCfgScale, Some(3.5), both.clone()), (Some(2.0), Some(3.0), 0));
    assert_eq!(outcome(GuidanceKind::TrueCfgScale, Some(3.5), fog.clone()), (Some(3.5), None, 1));
    assert_eq!(outcome(GuidanceKind::GuidanceScaleAboveOne, None, both.clone()), (None, Some(2.0), 1));
    assert_eq!(outcome(GuidanceKind::GuidanceScaleAboveOne, None, json!({"guidance_scale": 1})), (None, None, 0));
    assert_eq!(outcome(GuidanceKind::Distilled, None, both), (None, None, 2));
    assert_eq!(outcome(GuidanceKind::Distilled, None, fog), (None, None, 1));
}

#[test]
fn each_model_reads_its_own_scale() {
    let scale = |offer: Offer, fields| Some(validate_for(&offer, fields).unwrap().jobs.remove(0).0.guidance?.scale);
    assert_eq!(scale(z_image(), json!({"guidance_scale": 1, "true_cfg_scale": 7})), Some(1.0));
    assert_eq!(scale(qwen_image(), json!({"guidance_scale": 0})), Some(4.0));
    assert_eq!(scale(qwen_image(), json!({"true_cfg_scale": 1.5})), Some(1.5));
    assert_eq!([0, 1].map(|off| scale(qwen_image(), json!({"true_cfg_scale": off}))), [None, None]);
}

#[test]
fn an_option_that_the_model_lacks_is_refused_unless_it_changes_nothing() {
    let outcome = |options| validate_for(&qwen_image(), json!({"extra_params": options}));
    assert!(outcome(json!({"cfg_truncation": 1, "cfg_normalization": false})).is_ok());
    assert_eq!(outcome(json!({"cfg_truncation": 0.5})).unwrap_err().field(), Some("extra_params.cfg_truncation"));
    assert_eq!(
        outcome(json!({"cfg_normalization": true})).unwrap_err().field(),
        Some("extra_params.cfg_normalization")
    );
}

#[test]
fn hints_reach_the_orchestrator() {
    let hints =
        validate(json!({"priority": -3, "deadline_ms": 1500, "partial_images": 2, "stream": true})).unwrap().hints;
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
        let request = validate(json!({"size": spelling})).unwrap();
        assert_eq!((request.size, request.jobs[0].0.size), (size(1920, 1080), size(1920, 1088)));
    }
    assert_eq!(job(json!({"size": "Auto"})).size, size(1024, 768));
}

#[test]
fn seeds_count_up_and_wrap_as_in_torch() {
    let seeds = |first: Value| -> Vec<_> {
        validate(json!({"n": 2, "seed": first})).unwrap().jobs.iter().map(|(job, shown)| (job.seed, *shown)).collect()
    };
    assert_eq!(seeds(json!(7)), [(7, 7), (8, 8)]);
    assert_eq!(seeds(json!(-1)), [(u64::MAX, -1), (0, 0)]);
    assert_eq!(seeds(json!(u64::MAX)), [(u64::MAX, u64::MAX.into()), (0, 0)]);
}

#[test]
fn a_whole_float_is_an_integer() {
    let request = validate(json!({"n": 2.0, "num_inference_steps": 3.0, "seed": 1e19, "priority": -1.0})).unwrap();
    let (job, _) = &request.jobs[0];
    assert_eq!((request.jobs.len(), job.steps, job.seed, request.hints.priority), (2, 3, 10_u64.pow(19), -1));
}

#[test]
fn the_model_has_its_names_and_default() {
    assert!(validate(json!({"model": "ours"})).is_ok() && validate(json!({"model": "default"})).is_ok());
    assert!(validate(json!({"model": "theirs"})).unwrap_err().to_string().ends_with("one of: ours"));
}

#[test]
fn a_prompt_is_measured_in_characters() {
    assert!(validate(json!({"prompt": "猫".repeat(32_000)})).is_ok());
    assert!(validate(json!({"prompt": "a".repeat(32_000 + 1)})).is_err());
}

#[test]
fn a_refusal_names_its_field() {
    let bad_sizes = ["x", "512", "0x0", "15x64", "-16x16", "16x16x16", "2049x2048", "16x8193", "99999999999x16"];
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
        ("loraPath", json!({"loraPath": "style.safetensors"})),
        ("image", json!({"image": "data:image/png;base64,"})),
        ("extra_args.strength", json!({"extra_body": {"extra_args": {"strength": 0}}})),
        ("background", json!({"background": "transparent"})),
        ("sampler", json!({"sampler": "euler_ancestral"})),
        ("frame_count", json!({"frame_count": 9})),
        ("width", json!({"width": 15})),
        ("flow_shift", json!({"flow_shift": 0})),
        ("mask_path", json!({"mask_path": "mask.png"})),
        ("control_images", json!({"control_images": ["edges.png"]})),
        ("scheduler_name", json!({"scheduler_name": "ddim"})),
        ("sigmas", json!({"sigmas": [1000, 500]})),
        ("sigmas", json!({"sigmas": [0.5, 1]})),
        ("max_sequence_length", json!({"max_sequence_length": 1025, "prompt": "a ".repeat(600)})),
        ("steps", json!({"steps": "201"})),
        ("steps", json!({"steps": 4, "num_inference_steps": 5})),
        ("cfg_scale", json!({"cfg_scale": 4, "true_cfg_scale": 5})),
        ("seed", json!({"seed": 1, "extra_body": {"seed": 2}})),
        ("seed", json!({"seed": "1,000"})),
        ("seed", json!({"seed": "9".repeat(50)})),
        ("seed", json!({"seed": vec![0; 10_000]})),
        ("guidance_scale", json!({"guidance_scale": "NaN"})),
        ("extra_params.cfg_truncation", json!({"cfg_truncation": 0.5, "extra_params": {"cfg_truncation": 0.6}})),
        ("extra_body", json!({"extra_body": r#"{"seed": 7}"#})),
        ("aspect_ratio", json!({"aspect_ratio": "1:1"})),
        ("aspect_ratio", json!({"aspect_ratio": "0:0"})),
        ("image_size", json!({"image_size": "64x48", "size": "48x64"})),
        ("batch_size", json!({"batch_size": 2})),
        ("batch_size", json!({"batch_size": 3, "extra_body": {"batch_size": 2}, "n": 2})),
        ("num_steps", json!({"num_steps": 4})),
        ("cfg", json!({"cfg": 1})),
        ("cfg", json!({"cfg": 4, "guidance_scale": 0})),
        ("shift", json!({"shift": 2, "flow_shift": 3})),
        ("output_quality", json!({"output_quality": "low", "output_format": "jpeg"})),
        ("extra_body", json!({"extra_body": {"extra_body": {"extra_body": {"extra_body": {}}}}})),
    ]);
    for (expected, fields) in cases {
        let outcome = validate(fields.clone());
        assert!(matches!(&outcome, Err(Error::Invalid { field, .. }) if field == expected), "{fields}: {outcome:?}");
    }
}

#[test]
fn other_spellings_mean_the_same() {
    let cases = [
        (json!({"width": 96, "height": 48}), json!({"size": "96x48"})),
        (json!({"size": "64x48", "width": "96"}), json!({"size": "96x48"})),
        (json!({"height": 48}), json!({"size": "1024x48"})),
        (json!({"steps": 4}), json!({"num_inference_steps": 4})),
        (json!({"steps": "4", "num_inference_steps": 4.0}), json!({"num_inference_steps": 4})),
        (json!({"numInferenceSteps": 4, "Negative-Prompt": "a"}), json!({"steps": 4, "negative_prompt": "a"})),
        (json!({"num_images_per_prompt": 2, "extraBody": {"n": 2}}), json!({"n": 2})),
        (json!({"cfg_truncation": "0.5"}), json!({"extra_params": {"cfg_truncation": 0.5}})),
        (json!({"cfg_normalization": "True", "extra_args": {"cfg_normalization": 1}}), json!({"cfg_normalization": 1})),
        (json!({"max_sequence_length": 2048}), json!({"max_sequence_length": 1024})),
        (json!({"diffusers_kwargs": {"guidance_scale": " 2.5 "}}), json!({"guidance_scale": 2.5})),
    ];
    for (one, other) in cases {
        let [one, other] = [one, other].map(|mut fields| {
            fields["seed"] = u64::MAX.to_string().into();
            validate(fields).unwrap()
        });
        assert_eq!(one, other);
        assert_ne!(one, validate(json!({"seed": u64::MAX})).unwrap());
        assert_eq!((one.jobs[0].0.seed, one.warnings.len()), (u64::MAX, 0));
    }
}

#[test]
fn a_field_that_asks_for_what_is_drawn_anyway_is_never_refused() {
    let plain = json!({"seed": 7, "size": "64x48", "n": 2, "num_inference_steps": 4, "flow_shift": 3});
    let additions = json!({
        "width": 64, "height": "48", "steps": 4.0, "cfg_scale": 7, "cfg_truncation": 1, "cfg_normalization": false,
        "extra_body": [], "extra_args": "", "diffusers_kwargs": {}, "aspect_ratio": "4:3", "image_size": "64X48",
        "resolution": "auto", "batch_size": 2, "numImages": "2", "n_iter": 1, "num_steps": 4, "cfg": 4.0, "shift": "3.0",
        "output_quality": 80, "sampler_name": "Euler", "denoise": "1.0", "eta": 0.0, "clip_skip": -1, "tiling": false,
        "image": "", "init_images": [], "loras": [], "background": "auto", "num_frames": 1, "enhance_prompt": false,
        "_seed": 8, "_prompt": "old", "enable_hr": 0, "enable_teacache": 0, "prompt_extend": 0, "lora_scale": 0.8,
        "sigmas": [], "max_sequence_length": "",
    });
    let expected = validate(plain.clone()).unwrap();
    for (name, value) in additions.as_object().unwrap() {
        let mut fields = plain.clone();
        fields[name] = value.clone();
        let request = validate(fields).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(ValidRequest { warnings: Vec::new(), ..request }, expected, "{name}");
    }
    assert_eq!(warned(validate(json!({"guidance_scale": 0, "cfg": 1, "num_steps": 50}))), ["cfg", "num_steps"]);
}

#[test]
fn another_programs_name_for_a_sampler_must_agree_with_the_one_that_draws() {
    let mut offer = z_image();
    offer.model.sampler = Sampler::Unipc;
    let cases = [
        (json!({"scheduler": "Euler"}), false),
        (json!({"scheduler": "UniPCMultistepScheduler"}), true),
        (json!({"scheduler": "Euler", "sampler": "euler"}), true),
        (json!({"scheduler": "karras"}), false),
        (json!({"scheduler": "karras", "sigma_spacing": "karras"}), true),
        (json!({"scheduler": "simple", "sigma_spacing": "karras"}), false),
    ];
    for (fields, agrees) in cases {
        let refused = validate_for(&offer, fields.clone()).err();
        assert_eq!(refused.as_ref().and_then(Error::field), (!agrees).then_some("scheduler"), "{fields}");
    }
}

#[test]
fn a_schedulers_switch_for_a_spacing_points_to_the_field_that_sets_it() {
    for name in ["use_karras_sigmas", "useExponentialSigmas", "use_beta_sigmas"] {
        let request = validate(json!({name: true})).unwrap();
        assert_eq!(request.warning_texts(), [format!("`{name}` is ignored: the spacing is set by `sigma_spacing`")]);
        assert_eq!(request.sampling.1, SigmaSpacing::Shifted);
    }
}

#[test]
fn a_key_that_is_repeated_must_agree_with_itself() {
    assert!(RequestFields::from_json(br#"{"seed": 1, "seed": "1"}"#).is_ok());
    assert_eq!(RequestFields::from_json(br#"{"seed": 1, "seed": 2}"#).unwrap_err().field(), Some("seed"));
}

#[test]
fn a_field_without_effect_is_named_as_it_was_spelt() {
    let cases = [
        (json!({"quality": "hd", "user": null, "extra_params": {"x": []}}), vec!["extra_params.x", "quality"]),
        (json!({"background": "opaque", "loras": [], "scheduler": "Simple"}), vec!["background", "loras", "scheduler"]),
        (json!({"cfg_scale": 2}), vec!["cfg_scale"]),
        (json!({"prompt": "a <猫猫 <LoRA:neon:0.8> cat", "negative_prompt": "lora: <lora"}), vec!["<lora:...>"]),
        (json!({"_steps": 2, "seed": "", "sigmas": [], "size": ""}), vec!["_steps", "seed", "sigmas", "size"]),
        (json!({"guidance_scale": 0, "negative_prompt": "fog"}), vec!["negative_prompt"]),
        (json!({"guidance_scale": 0, "negative_prompt": "", "cfg_truncation": 0.5}), vec!["cfg_truncation"]),
        (json!({"output_compression": 50, "partial_images": 1}), vec!["output_compression", "partial_images"]),
    ];
    for (fields, names) in cases {
        assert_eq!(warned(validate(fields)), names);
    }
    assert_eq!(warned(validate_for(&qwen_image(), json!({"guidance_scale": 2}))), ["guidance_scale"]);
}

#[test]
fn a_job_is_foreseen_without_the_adapters_that_it_names() {
    let fields = json!({"model": "ink", "lora": "lightning", "size": "500x300", "steps": 4, "true_cfg_scale": 1});
    let job = read(fields).unwrap().foreseen_job(&qwen_image().model, u64::MAX).unwrap();
    assert_eq!((job.size, job.steps, job.guidance), (size(512, 304), 4, None));
}

#[test]
fn warnings_are_bounded() {
    let fields = (0..5000).map(|index| (format!("{index}{}", "x".repeat(index % 300)), json!(0))).collect();
    let warnings = validate(fields).unwrap().warning_texts();
    assert_eq!((warnings.len(), warnings[100].as_str()), (101, "4900 more fields are ignored"));
    assert!(warnings.iter().all(|warning| warning.len() < 300));
}

#[test]
fn the_servers_defaults_come_between_the_requests_and_the_models() {
    let defaults = json!({"steps": 4, "width": 64, "true_cfg_scale": 1, "seed": 7});
    let stated = json!({"steps": 4, "size": "64x768", "seed": 7});
    for defaults in [json!({"0": defaults}), defaults] {
        assert_eq!(with_defaults(defaults.clone(), json!({"size": "auto"})), validate(stated.clone()).unwrap());
        let (job, _) = &with_defaults(defaults.clone(), json!({"steps": 2, "size": "32x32"})).jobs[0];
        assert_eq!((job.steps, job.size), (2, size(32, 32)));
        assert_eq!(with_defaults(defaults, json!({"height": 32})).size, size(64, 32));
    }
}

#[test]
fn a_default_form_of_reply_gives_way_to_the_clients() {
    let (file, stream) = (json!({"response_format": "file"}), json!({"stream": true}));
    assert_eq!(with_defaults(file.clone(), stream.clone()).delivery, Delivery::Stream);
    assert_eq!(with_defaults(stream.clone(), file).delivery, Delivery::File);
    assert_eq!(with_defaults(stream, json!({"response_format": "url"})).delivery, Delivery::Addresses);
}

#[test]
fn addresses_are_given_when_asked_for_or_expected_if_the_files_are_sure_to_fit() {
    let offer = Offer { max_pixels: u64::MAX, ..z_image() };
    let delivery = |mut fields: Value| {
        fields["prompt"] = "a kettle".into();
        let fields = RequestFields::from_json(fields.to_string().as_bytes()).unwrap();
        offer.validate(Uuid::nil(), fields).map(|request| request.delivery).ok()
    };
    for (fields, expected) in [
        (json!({"model": "dall-e-3"}), Some(Delivery::MessageWithAddresses)),
        (json!({"model": "dall-e-2", "response_format": "b64_json"}), Some(Delivery::Message)),
        (json!({"model": "dall-e-3", "stream": true}), Some(Delivery::Stream)),
        (json!({"model": "dall-e-3", "n": 10, "size": "8192x4096"}), Some(Delivery::Message)),
        (json!({"model": "gpt-image-1.5"}), Some(Delivery::Message)),
        (json!({"response_format": "url", "n": 10, "size": "4096x4096"}), Some(Delivery::Addresses)),
        (json!({"response_format": "url", "n": 10, "size": "8192x4096"}), None),
        (json!({"response_format": "url", "stream": true}), None),
    ] {
        assert_eq!(delivery(fields.clone()), expected, "{fields}");
    }
}

#[test]
fn sigmas_set_the_steps_unless_they_are_only_a_default() {
    let outcome = |defaults, fields| {
        let request = with_defaults(defaults, fields);
        let (job, _) = &request.jobs[0];
        (job.steps, job.options.sigmas.is_some(), request.warnings.len())
    };
    assert_eq!(outcome(json!({"steps": 4}), json!({"sigmas": "1, 0.5"})), (2, true, 0));
    assert_eq!(outcome(json!({}), json!({"sigmas": [1, 0.5], "steps": 2})), (2, true, 0));
    assert_eq!(outcome(json!({}), json!({"sigmas": [1, 0.5], "steps": 4})), (2, true, 1));
    assert_eq!(outcome(json!({"sigmas": [1, 0.5]}), json!({"steps": 2})), (2, true, 0));
    assert_eq!(outcome(json!({"sigmas": [1, 0.5]}), json!({"steps": 4})), (4, false, 0));
}

#[test]
fn defaults_that_would_have_no_effect_are_refused() {
    for (defaults, named) in [
        (r#"{"step": 4}"#, "`step`"),
        (r#"{"1": {}}"#, "`1`"),
        (r#"{"0": {"n": 0}}"#, "`n`"),
        (r#"{"cfg": 4}"#, "`cfg`"),
    ] {
        let message = RequestFields::from_defaults(defaults).unwrap_err().to_string();
        assert!(message.starts_with(named), "{message}");
    }
}
