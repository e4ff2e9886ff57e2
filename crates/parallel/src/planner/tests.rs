use omni_core::request::{Sampler, SigmaSpacing};
use omni_core::{Defaults, GuidanceKind, ImageUse, ModelShape, Size};

use super::*;

fn z_image(guidance_scale: f32) -> ModelInfo {
    let size = Size { width: 1024, height: 1024 };
    ModelInfo {
        family: "Z-Image",
        size_multiple: 16,
        max_size: size,
        max_prompt_tokens: 512,
        guidance: GuidanceKind::GuidanceScale,
        takes_cfg_options: true,
        images: ImageUse::Start,
        sampler: Sampler::Euler,
        sigma_spacing: SigmaSpacing::Shifted,
        defaults: Defaults { size, steps: 8, guidance_scale, embedded_guidance: None, negative_prompt: "" },
        shape: ModelShape {
            pixels_per_token: 256,
            pixels_per_vision_token: 0,
            max_text_tokens: 512,
            pads_text: false,
            heads: 30,
            width: 3840,
            blocks: 32,
            main_blocks: 30,
            block_flops_per_token: 354e6,
            quantized_share: 0.0,
            text_weights: 0.0,
            decode_flops_per_pixel: 9e6,
        },
    }
}

/// The layouts of `gpus`, best first, for a model with 20 GiB of weights. With `streams`, what does not fit is streamed.
fn estimates(model: &ModelInfo, gpus: usize, hardware: &Hardware, streams: bool) -> Vec<Estimate> {
    let fit = |layout: Config| -> Result<_, ()> {
        let bytes: u64 = (20 << 30) / layout.tensor_parallel_size as u64;
        let per_pass = if streams { bytes.saturating_sub(hardware.memory_bytes) } else { 0 };
        let streamed = Streamed { per_pass, ..Streamed::default() };
        Ok(Fit { fits: bytes - per_pass <= hardware.memory_bytes, fits_solo: layout.adaptive, bytes, streamed })
    };
    plan(model, gpus, hardware, PlannedJob::default_of(model), |layout| layout, fit).unwrap()
}

fn ranked(model: &ModelInfo, gpus: usize, hardware: &Hardware) -> Vec<String> {
    estimates(model, gpus, hardware, false).iter().map(|estimate| estimate.config.to_string()).collect()
}

fn link(bytes_per_second: f64) -> Link {
    Link { bytes_per_second, ..Link::NVLINK }
}

#[test]
fn heavy_traffic_crosses_hosts_only_on_a_quick_network() {
    let best = |guidance, network| {
        let hardware = &Hardware { hosts: 2, network, ..Hardware::default() };
        let all = estimates(&z_image(guidance), 4, hardware, false);
        (
            all[0].config.to_string(),
            why_best(&all, hardware).contains("stays inside each host, as the hosts are linked at 2 GB/s"),
        )
    };
    assert_eq!(best(0.0, Link::TCP), ("-dp 2 --usp 2 --adaptive".into(), true));
    assert_eq!(best(4.0, Link::TCP), ("--cfg-parallel-size 2 --usp 2 --adaptive".into(), true));
    assert!(!best(0.0, link(600e9)).0.contains("-dp"));
}

#[test]
fn a_hosts_ranks_share_its_network_and_a_replica_may_straddle_hosts() {
    let network = Link { bytes_per_second: 1.0, seconds_per_exchange: 0.0 };
    let hardware =
        Hardware { hosts: 2, network, link: Link { bytes_per_second: 1e9, ..network }, ..Hardware::default() };
    let crossing = |data_parallel_size, ulysses_degree, ring_degree| {
        let config = Config { data_parallel_size, ulysses_degree, ring_degree, ..Config::SINGLE };
        let traffic = Traffic::new(&config, &hardware);
        [traffic.ulysses, traffic.ring].map(|exchange| exchange.seconds(1.0).round())
    };
    assert_eq!(crossing(1, 8, 1), [16.0, 0.0]);
    assert_eq!(crossing(1, 4, 2), [0.0, 4.0]);
    assert_eq!(crossing(1, 1, 8), [0.0, 1.0]);
    assert_eq!(crossing(2, 4, 1), [0.0, 0.0]);
    assert_eq!(crossing(3, 2, 1), [1.0, 0.0]);
}

#[test]
fn the_best_layout_is_never_slower_than_fewer_gpus() {
    let speeds = [0.1e9, 2e9, 25e9, 300e9];
    let links = speeds.into_iter().flat_map(|inside| speeds.map(|between| (link(inside), link(between))));
    for (link, network) in links {
        for (gpus, hosts, gib) in [(2, 1, 80), (2, 2, 16), (4, 1, 16), (6, 2, 80), (8, 2, 8), (16, 4, 16)] {
            let hardware = Hardware { link, network, hosts, memory_bytes: gib << 30, ..Hardware::default() };
            let all = estimates(&z_image(0.0), gpus, &hardware, true);
            let mut fewer = all.iter().filter(|other| other.config.replica_ranks() < all[0].config.replica_ranks());
            assert!(fewer.all(|other| other.seconds >= all[0].seconds), "{} on {hardware:?}", all[0].config);
        }
    }
}

#[test]
fn a_layout_is_compared_with_fewer_gpus_than_the_flags_give_the_vae() {
    let (model, hardware) = (z_image(0.0), Hardware { link: link(1e9), ..Hardware::default() });
    let with_flags = |layout| Config { vae_patch_parallel_size: 2, ..layout };
    let fit = |_| Ok::<_, ()>(Fit { fits: true, ..Fit::default() });
    let all = plan(&model, 2, &hardware, PlannedJob::default_of(&model), with_flags, fit).unwrap();
    assert!(all.iter().all(|own| own.config.replica_ranks() == 2));
    let usp = all.iter().find(|own| own.config.ulysses_degree == 2).unwrap();
    assert_eq!(usp.beaten_by().unwrap().0.to_string(), "-dp 2");
}

#[test]
fn a_reason_says_what_its_figures_leave_out() {
    let best = |hardware| why_best(&estimates(&z_image(0.0), 4, &hardware, true), &hardware);
    let network = Link { bytes_per_second: 80e9, ..Link::TCP };
    let quicker_layout_rejected = best(Hardware { hosts: 2, network, ..Hardware::default() });
    assert!(quicker_layout_rejected.contains(", and is only 2."), "{quicker_layout_rejected}");
    let small_gpus = best(Hardware { memory_bytes: 12 << 30, ..Hardware::default() });
    assert!(small_gpus.contains("as quick as one GPU with room for the model"), "{small_gpus}");
}

#[test]
fn the_adaptive_layout_has_the_latency_of_spreading_and_the_images_of_replicas() {
    let all = estimates(&z_image(0.0), 4, &Hardware::default(), false);
    let row = |name: &str| all.iter().find(|estimate| estimate.config.to_string() == name).unwrap();
    assert_eq!(all[0].config, row("--usp 4 --adaptive").config);
    assert_eq!((all[0].seconds, all[0].images_per_second), (row("--usp 4").seconds, row("-dp 4").images_per_second));
    assert_eq!(all.iter().filter(|estimate| estimate.config.adaptive).count(), 2, "one for 2 ranks, and one for 4");
}

#[test]
fn a_gain_too_small_for_a_fixed_layout_is_taken_adaptively() {
    let all = ranked(&z_image(0.0), 4, &Hardware { link: link(36e9), ..Hardware::default() });
    let place = |name| all.iter().position(|other| other == name).unwrap();
    assert!(place("--usp 4 --adaptive") == 0 && place("-dp 4") < place("--usp 4"), "{all:?}");
}

#[test]
fn a_slower_gpu_gains_more_from_the_same_link() {
    let pcie = Hardware { link: link(10e9), ..Hardware::default() };
    let is_spread = |hardware| !ranked(&z_image(0.0), 2, &hardware)[0].contains("-dp");
    assert!(!is_spread(pcie) && is_spread(Hardware { gemm_flops_per_second: 100e12, ..pcie }));
}

#[test]
fn the_plan_follows_guidance_links_and_memory() {
    let best = |guidance, hardware: Hardware| ranked(&z_image(guidance), 2, &hardware).remove(0);
    let nvlink = Hardware::default();
    assert_eq!(best(0.0, nvlink), "--usp 2 --adaptive");
    assert_eq!(best(4.0, nvlink), "--cfg-parallel-size 2 --adaptive");
    assert_eq!(best(0.0, Hardware { link: link(5e9), ..nvlink }), "-dp 2");
    assert_eq!(best(0.0, Hardware { memory_bytes: 16 << 30, ..nvlink }), "-tp 2");
    assert_eq!(best(0.0, Hardware { memory_bytes: 8 << 30, ..nvlink }), "-tp 2", "the nearest to fitting");
}

fn qwen_image() -> ModelInfo {
    let mut model = z_image(4.0);
    let (block_flops_per_token, text_weights) = (226e6, 113e6);
    model.shape = ModelShape { heads: 24, width: 3072, blocks: 60, block_flops_per_token, text_weights, ..model.shape };
    model.defaults.steps = 50;
    model
}

/// The figures are from docs/performance.md.
#[test]
fn speed_ups_are_within_a_tenth_of_their_projections() {
    let (z_image, qwen_image) = (&z_image(0.0), &qwen_image());
    let rows: [(_, _, _, _, &[f64]); 17] = [
        (z_image, 1024, "--usp 2", 2, &[1.86, 1.85, 1.60, 0.95]),
        (z_image, 1024, "--usp 4", 4, &[3.53, 3.38, 1.73, 0.84]),
        (z_image, 2048, "--usp 2", 2, &[1.94]),
        (z_image, 2048, "--usp 4", 4, &[3.69]),
        (z_image, 2048, "--usp 8", 8, &[7.10]),
        (qwen_image, 1024, "--cfg-parallel-size 2", 2, &[1.96]),
        (qwen_image, 1024, "--usp 2", 2, &[1.91]),
        (qwen_image, 1024, "--ring 2", 2, &[1.85]),
        (qwen_image, 1024, "--cfg-parallel-size 2 --usp 2", 4, &[3.62, 3.46, 3.08, 1.56]),
        (qwen_image, 1024, "--usp 4", 4, &[3.64]),
        (qwen_image, 1024, "--usp 2 --ring 2", 4, &[3.27]),
        (qwen_image, 1024, "--ring 4", 4, &[3.06]),
        (qwen_image, 1024, "--cfg-parallel-size 2 --usp 4", 8, &[6.94, 6.50, 2.85, 1.50]),
        (qwen_image, 1024, "--usp 8", 8, &[6.51]),
        (qwen_image, 2048, "--usp 4", 4, &[3.82]),
        (qwen_image, 2048, "--usp 8", 8, &[7.53]),
        (qwen_image, 2048, "--cfg-parallel-size 2 --usp 4", 8, &[7.67, 7.52, 4.28, 2.13]),
    ];
    for (model, side, layout, gpus, projected) in rows {
        let mut model = model.clone();
        model.defaults.size = Size { width: side, height: side };
        for (speed, projected) in [300e9, 150e9, 25e9, 10e9].into_iter().zip(projected) {
            let all = |gpus| estimates(&model, gpus, &Hardware { link: link(speed), ..Hardware::default() }, false);
            let own = all(gpus).into_iter().find(|own| own.config.to_string() == layout).unwrap();
            let planned = all(1)[0].seconds / own.seconds;
            assert!((planned / projected - 1.0).abs() < 0.1, "{layout}: {planned} against {projected}");
        }
    }
}

#[test]
fn the_plan_orders_qwen_images_layouts_as_their_projections_do() {
    // The projections of `--usp 2` and `--ring 2` are too close to order, as are those of the two quickest layouts of four GPUs.
    let projected: [&[&str]; 5] = [
        &["--cfg-parallel-size 2", "--usp 2"],
        &["--cfg-parallel-size 2", "--ring 2"],
        &["--cfg-parallel-size 2 --usp 2", "--usp 2 --ring 2", "--ring 4"],
        &["--usp 4", "--usp 2 --ring 2"],
        &["--cfg-parallel-size 2 --usp 4", "--usp 8"],
    ];
    for (gpus, quickest_first) in [2, 2, 4, 4, 8].into_iter().zip(projected) {
        let names = ranked(&qwen_image(), gpus, &Hardware::default()).into_iter();
        assert_eq!(names.filter(|name| quickest_first.contains(&name.as_str())).collect::<Vec<_>>(), quickest_first);
    }
}

#[test]
fn a_text_is_common_only_over_nvlink() {
    let is_common = |hardware: Hardware| {
        let mut all = estimates(&qwen_image(), 8, &hardware, false).into_iter();
        let config = all.find(|own| own.config.to_string() == "--usp 8").unwrap().tuned;
        crate::Tokens::common(crate::Topology { config, index: 0 }, [32]).is_some()
    };
    let linked = |speed| Hardware { link: link(speed), ..Hardware::default() };
    let hardware = [linked(300e9), linked(100e9), linked(25e9), Hardware { hosts: 2, ..linked(300e9) }];
    assert_eq!(hardware.map(is_common), [true, true, false, false]);
}

#[test]
fn chunks_are_chosen_for_slow_links_unless_weights_are_streamed() {
    let usp = |hardware: &Hardware, streams| {
        estimates(&z_image(0.0), 2, hardware, streams)
            .into_iter()
            .find(|own| own.config.to_string() == "--usp 2")
            .unwrap()
    };
    let pcie = Hardware { link: link(25e9), ..Hardware::default() };
    assert_eq!(usp(&Hardware::default(), false).tuned.chunk_tokens, Some(0));
    assert_eq!(usp(&Hardware { memory_bytes: 16 << 30, ..pcie }, true).tuned.chunk_tokens, Some(0));

    let (chosen, model) = (usp(&pcie, false), z_image(0.0));
    let whole = seconds(&model, &chosen.config, &pcie, PlannedJob::default_of(&model), Streamed::default());
    assert!(chosen.tuned.chunk_tokens > Some(0) && whole / chosen.seconds > 1.3, "{chosen:?} against {whole}");
}

#[test]
fn tensor_parallelism_takes_chunks_even_over_nvlink() {
    let all = estimates(&z_image(0.0), 2, &Hardware::default(), false);
    let chunked: Vec<_> =
        all.iter().filter(|own| own.tuned.chunk_tokens > Some(0)).map(|own| own.config.to_string()).collect();
    assert_eq!(chunked, ["-tp 2"]);
}

#[test]
fn an_impossible_layout_is_refused_with_its_neighbours() {
    let shape = z_image(0.0).shape;
    assert_eq!(check(&shape, &Config { tensor_parallel_size: 7, ulysses_degree: 8, ..Config::SINGLE }), Ok(()));
    let message = check(&shape, &Config { cfg_parallel_size: 4, ..Config::SINGLE }).unwrap_err();
    assert!(message.contains("two branches") && message.contains("`--cfg-parallel-size 2 --usp 2`"), "{message}");
    let message = check(&shape, &Config { tensor_parallel_size: 32, ..Config::SINGLE }).unwrap_err();
    assert!(message.contains("30 heads") && message.contains("-tp 16"), "{message}");
}
