//! Generated bodies against both routes' parsers and the validator: no panic, a refusal that is the client's to mend,
//! or a plan within every limit.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use uuid::Uuid;

use super::chat::Chat;
use super::{body, images};
use crate::error::Reason;
use crate::request::tests::{qwen_image, z_image};
use crate::{Error, ImageRequest, Offer, Plan};

/// Every field of either route, with values that it takes.
fn fields() -> Value {
    json!({
        "prompt": ["猫"], "model": ["ours", "default"], "n": [1, 10], "num_outputs_per_prompt": [2],
        "size": ["auto", "16x16", "17 × 8191", "32768x16", "2048X2048"], "width": [16, 999], "height": [17, 2048],
        "num_inference_steps": [1, 200], "guidance_scale": [0, 20], "true_cfg_scale": [0, 1, 4], "cfg_scale": [2],
        "negative_prompt": ["", " "], "seed": [i64::MIN, u64::MAX], "generator_device": ["cpu"],
        "output_format": ["PNG", "jpg", "webp"], "output_compression": [0, 100], "response_format": ["file"],
        "stream": [true], "partial_images": [0, 3], "priority": [i32::MIN], "deadline_ms": [1, u32::MAX],
        "extra_params": [{"cfg_truncation": 0.5}], "extra_args": [{"cfg_normalization": true}], "lora": [null],
        "extra_body": [{"height": 64}], "messages": [[{"role": "user", "content": [{"text": "a"}, "b"]}]],
    })
}

fn anything(random: &mut StdRng, depth: u32) -> Value {
    let edges = [0, 1, 15, 201, 1 << 14, 1 << 16, u32::MAX.into(), 1 << 32, i64::MAX];
    let edge = |random: &mut StdRng| edges.choose(random).unwrap() * [1, 1, -1].choose(random).unwrap();
    let keys = ["role", "content", "text", "cfg_truncation", "cfg_normalization", "seed", "size", "extra_body"];
    match random.random_range(0..if depth == 0 { 7 } else { 9 }) {
        0 => [Value::Null, true.into(), u64::MAX.into()].choose(random).unwrap().clone(),
        1 | 2 => edge(random).into(),
        3 => (*[-0.0, 0.5, 1e-46, 3.5e38, -1e308].choose(random).unwrap()).into(),
        4 => format!("{}x{}", edge(random), edge(random)).into(),
        5 => (0..random.random_range(0..300)).map(|_| random.random::<char>()).collect::<String>().into(),
        6 => ["", " ", "x", "user", "\0"]
            .choose(random)
            .unwrap()
            .repeat(*[1, 1, 1, 33_000].choose(random).unwrap())
            .into(),
        7 => (0..random.random_range(0..3)).map(|_| anything(random, depth - 1)).collect(),
        _ => (0..random.random_range(0..3))
            .map(|_| (*keys.choose(random).unwrap(), anything(random, depth - 1)))
            .collect(),
    }
}

fn generated(random: &mut StdRng, fields: &Value) -> Vec<u8> {
    let mut body = json!({"prompt": "a kettle", "messages": [{"role": "user", "content": "a kettle"}]});
    for (name, good) in fields.as_object().unwrap() {
        match random.random_range(0..30) {
            0 => body[name] = anything(random, 3),
            1..6 => body[name] = good.as_array().unwrap().choose(random).unwrap().clone(),
            _ => {}
        }
    }
    let mut bytes = body.to_string().into_bytes();
    let place = random.random_range(0..bytes.len());
    match random.random_range(0..20) {
        0 => bytes.truncate(place),
        1 => bytes[place] = random.random(),
        _ => {}
    }
    bytes
}

fn within_limits(Plan { jobs, size, format, hints }: &Plan, offer: &Offer) -> bool {
    let covers = |drawn: u32, asked: u32, max: u32| {
        drawn.is_multiple_of(16)
            && (asked..asked + 16).contains(&drawn)
            && (16..=max.min(format.max_side())).contains(&asked)
    };
    let scales = offer.model.guidance.neutral_scale().next_up()..=20.0;
    (1..=10).contains(&jobs.len())
        && size.pixels() <= offer.max_pixels
        && hints.previews <= 3
        && jobs.iter().all(|(job, seed)| {
            covers(job.size.width, size.width, offer.model.max_size.width)
                && covers(job.size.height, size.height, offer.model.max_size.height)
                && (1..=200).contains(&job.steps)
                && (1..=32_000).contains(&job.prompt.trim().chars().count())
                && job.guidance.as_ref().is_none_or(|guidance| scales.contains(&guidance.scale))
                && serde_json::to_value(seed).is_ok()
        })
}

#[test]
fn any_body_gives_a_sound_plan_or_a_short_refusal() {
    type Route = fn(body::Object) -> Result<ImageRequest, Error>;
    let routes: [Route; 2] = [|body| Ok(images::parse(body)?.0), |body| Ok(Chat::parse(body)?.request)];
    let (fields, offers, mut planned) = (fields(), [z_image(), qwen_image()], 0);
    for seed in 0..20_000 {
        let mut random = StdRng::seed_from_u64(seed);
        let (route, offer) = (routes.choose(&mut random).unwrap(), offers.choose(&mut random).unwrap());
        let request = body::parse(&generated(&mut random, &fields)).and_then(route);
        match request.and_then(|request| offer.plan(Uuid::nil(), request)) {
            Ok(plan) => {
                assert!(within_limits(&plan, offer), "seed {seed}: {plan:?}");
                planned += 1;
            }
            Err(error) => {
                let named = error.field().and_then(|field| field.split(['.', '[']).next());
                let explained = named.map_or(matches!(error, Error::Malformed(_)), |name| !name.is_empty());
                assert!(explained && error.reason() == Reason::Invalid, "seed {seed}: {error:?}");
                assert!(error.to_string().chars().count() < 500, "seed {seed}: {error}");
            }
        }
    }
    assert!((4_000..16_000).contains(&planned), "{planned} plans: the generator has stopped reaching both sides");
}
