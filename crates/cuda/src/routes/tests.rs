use omni_backend::{Activation, Epilogue, LinearShape, Precision, RopePairs};

use super::Generation::{Ada, Ampere, Blackwell, GeforceBlackwell};
use super::*;
use crate::hopper::{Multiprocessors, TransposedKind};

const DIT: AttentionShape =
    AttentionShape { heads: 30, kv_heads: 30, head_size: 128, causal: false, partial: false, quantized: false };
const SWIGLU: LinearShape = LinearShape {
    inputs: 3840,
    outputs: 20_480,
    precision: Precision::Model,
    bias: false,
    epilogue: Epilogue { activation: Activation::Swiglu, ..Epilogue::NONE },
};

fn gpu(name: &str) -> Routes {
    let known = [
        ("A100", (8, 0)),
        ("RTX 3090", (8, 6)),
        ("L40S", (8, 9)),
        ("H100", (9, 0)),
        ("B200", (10, 0)),
        ("RTX 5090", (12, 0)),
    ];
    let (_, capability) = known.into_iter().find(|(own, _)| *own == name).unwrap();
    Routes::new(name.into(), capability, 132)
}

fn refusal(routes: &Routes, operation: Operation) -> Option<String> {
    routes.check(&[operation]).err().map(|error| error.to_string())
}

fn linear(shape: LinearShape) -> Operation {
    Operation::Linear { shape, beside_exchange: false, is_minor: false }
}

/// Every choice and refusal that depends on the GPU.
fn choices(routes: &Routes) -> impl PartialEq + std::fmt::Debug + use<> {
    (
        routes.linear(&SWIGLU, 4128, false).ok(),
        routes.linear(&LinearShape { precision: Precision::Fp8, ..SWIGLU }, 4128, false).ok(),
        routes.attention(&DIT, 4128..=4128).ok(),
        routes.attention(&AttentionShape { quantized: true, ..DIT }, 4128..=4128).ok(),
        routes.conv(128, 128).ok(),
        (routes.uses_hopper_kernels(), routes.uses_cudnn(), routes.launches_early()),
    )
}

#[test]
fn only_a_few_rows_in_bf16_without_company_take_hoppers_short_gemm() {
    let (hopper, fp8) = (gpu("H100"), LinearShape { precision: Precision::Fp8, ..SWIGLU });
    let is_short =
        |routes: &Routes, shape, rows, company| routes.linear(shape, rows, company).unwrap() == LinearRoute::Short;
    assert_eq!([0, 1, 64, 65].map(|rows| is_short(&hopper, &SWIGLU, rows, false)), [false, true, true, false]);
    assert!(!is_short(&hopper, &SWIGLU, 20, true) && !is_short(&hopper, &fp8, 20, false));
    assert!(
        !is_short(&gpu("L40S"), &SWIGLU, 20, false) && !is_short(&hopper.batch_invariant(true), &SWIGLU, 20, false)
    );
}

#[test]
fn one_wave_of_tiles_in_bf16_without_company_takes_the_norming_gemm() {
    let layer = |inputs, outputs| LinearShape { inputs, outputs, epilogue: Epilogue::NONE, ..SWIGLU };
    let tokens = |(rows, inputs, outputs)| {
        gpu("H100").norming_kernel(&layer(inputs, outputs), rows, 1, false, false).map(|kernel| kernel.tokens)
    };
    // Qwen-Image's two layers and Z-Image's, and then the shapes in `tests/twins/norming.rs`.
    let real = [(1024, 3072, 3072), (1024, 12288, 3072), (1032, 3840, 3840), (1056, 10240, 3840)];
    assert_eq!(real.map(tokens), [208, 128, 176, 176].map(Some));
    let twins = [
        (1032, 528, 3840),
        (1024, 3080, 3072),
        (1020, 400, 3072),
        (1030, 64, 3072),
        (1001, 3136, 3072),
        (1056, 1160, 3840),
        (2070, 40, 1536),
    ];
    assert_eq!(twins.map(tokens), [176, 128, 208, 208, 128, 176, 208].map(Some));
    let ill_fitting = [(0, 3072, 3072), (900, 3072, 3072), (1057, 3840, 3840), (2048, 3072, 3072), (832, 4096, 4096)];
    assert_eq!(ill_fitting.map(tokens), [None; 5]);

    let (plain, hopper) = (layer(3072, 3072), gpu("H100"));
    let takes =
        |routes: &Routes, shape, pieces, company| routes.norming_kernel(shape, 1024, pieces, false, company).is_some();
    let fp8 = LinearShape { precision: Precision::Fp8, ..plain };
    assert!(takes(&hopper, &plain, 8, false) && !takes(&hopper, &plain, 9, false));
    assert_eq!([1, 2].map(|pieces| hopper.norming_kernel(&plain, 1024, pieces, true, false).is_some()), [false, true]);
    assert!(!takes(&hopper, &plain, 1, true) && !takes(&hopper, &fp8, 1, false));
    assert!(!takes(&gpu("L40S"), &plain, 1, false) && !takes(&hopper.batch_invariant(true), &plain, 1, false));
}

#[test]
fn updates_are_fused_only_where_hoppers_gemm_can_take_them_and_is_full() {
    let fused = |name, shape, rows, updates| gpu(name).updated_linear(&shape, rows, updates) == UpdateRoute::Hopper;
    assert!(fused("H100", SWIGLU, 4128, 2) && fused("H100", SWIGLU, 4128, 12));
    assert!(!fused("L40S", SWIGLU, 4128, 2) && !fused("H100", SWIGLU, 32, 2) && !fused("H100", SWIGLU, 4128, 13));
    assert!(!fused("H100", LinearShape { precision: Precision::Int8, ..SWIGLU }, 4128, 2));
    assert!(!fused("H100", LinearShape { outputs: 20_480 + 128, ..SWIGLU }, 4128, 2));
}

#[test]
fn hoppers_tiles_are_narrowed_only_where_that_fills_the_last_wave() {
    let used = |outputs, plain| hopper::linear_tiling(4128, outputs, plain, 132).used;
    assert!(used(3840, true) > 0.97 && used(11_520, true) > 0.97);
    assert!(used(3840, false) < 0.92, "only a layer without an activation has narrow tiles");
    assert_eq!(used(3840 + 128, true), 0.0);
}

#[test]
fn only_many_rows_are_shrunk_by_hoppers_kernel() {
    let on_hopper = |name, rows| gpu(name).shrink(rows) == ShrinkRoute::Hopper;
    assert!(on_hopper("H100", 4128) && !on_hopper("H100", 1056) && !on_hopper("L40S", 4128));
}

#[test]
fn a_forced_hopper_chooses_as_the_other_generation_does() {
    for (forced, name) in
        [(Ampere, "A100"), (Ampere, "RTX 3090"), (Ada, "L40S"), (Blackwell, "B200"), (GeforceBlackwell, "RTX 5090")]
    {
        assert_eq!(choices(&gpu("H100").limited_to(Some(forced))), choices(&gpu(name)), "{name}");
        assert_ne!(choices(&gpu("H100")), choices(&gpu(name)), "{name}");
    }
    assert_eq!(choices(&gpu("A100").limited_to(Some(Blackwell))), choices(&gpu("A100")), "forcing adds nothing");
}

#[test]
fn attention_takes_the_route_of_its_shape() {
    use AttentionRoute::{Cudnn, Gemms, Hopper, Portable};
    let text = AttentionShape { heads: 32, kv_heads: 8, causal: true, ..DIT };
    let vae = AttentionShape { heads: 1, kv_heads: 1, head_size: 512, ..DIT };
    let cases = [
        (DIT, 4128..=4128, [Hopper, Portable, Cudnn]),
        (DIT, 32..=512, [Hopper, Portable, Portable]),
        (DIT, 0..=4128, [Hopper, Portable, Portable]),
        (DIT, 0..=0, [Portable; 3]),
        (text, 600..=600, [Portable; 3]),
        (vae, 16_384..=16_384, [Gemms; 3]),
    ];
    for (shape, keys, expected) in cases {
        let found = ["H100", "A100", "B200"].map(|name| gpu(name).attention(&shape, keys.clone()).unwrap());
        assert_eq!(found, expected, "{shape:?}, {keys:?}");
    }
}

#[test]
fn only_a_b200_needs_cudnn() {
    for name in ["A100", "RTX 3090", "L40S", "RTX 5090"] {
        let routes = gpu(name);
        assert!(!routes.uses_cudnn(), "{name}");
        assert_eq!(routes.attention(&DIT, 4128..=4128).unwrap(), AttentionRoute::Portable, "{name}");
        assert_eq!(routes.conv(128, 128).unwrap(), ConvRoute::Portable, "{name}");
    }
    assert_eq!(["H100", "B200"].map(|name| gpu(name).uses_cudnn()), [false, true]);
    assert_eq!(gpu("B200").conv(128, 128).unwrap(), ConvRoute::Cudnn);
}

#[test]
fn swiglu_is_fused_where_its_tiles_fill_a_hopper() {
    let route = |name, rows| gpu(name).linear(&SWIGLU, rows, false).unwrap();
    assert_eq!(route("H100", 4128), LinearRoute::Hopper);
    assert_eq!([route("H100", 96), route("L40S", 4128)], [LinearRoute::BlasThenActivate; 2]);
}

#[test]
fn gelu_in_bf16_leaves_cublaslt_only_with_full_tiles() {
    let epilogue = Epilogue { activation: Activation::Gelu, ..Epilogue::NONE };
    let gelu = LinearShape { inputs: 3072, outputs: 12_288, bias: true, epilogue, ..SWIGLU };
    let is_own = |routes: Routes, shape, rows| routes.linear(&shape, rows, false).unwrap() == LinearRoute::HopperOrBlas;
    assert!(is_own(gpu("H100"), gelu, 8192) && !is_own(gpu("H100"), gelu, 4608));
    assert!(!is_own(gpu("L40S"), gelu, 8192) && !is_own(gpu("H100").batch_invariant(true), gelu, 8192));
    let others = [LinearShape { precision: Precision::Fp8, ..gelu }, LinearShape { epilogue: Epilogue::NONE, ..gelu }];
    assert!(others.into_iter().all(|shape| !is_own(gpu("H100"), shape, 8192)));
}

#[test]
fn a_hoppers_gemm_rounds_an_activation_to_fp8_unless_bits_must_not_depend_on_the_batch() {
    use Precision::{Fp8, Model};
    let gelu = |precision, result| {
        let epilogue = Epilogue { activation: Activation::Gelu, precision: result };
        LinearShape { inputs: 3072, outputs: 12_288, precision, bias: true, epilogue }
    };
    let route = |routes: Routes, shape, rows| routes.linear(&shape, rows, false).unwrap();
    assert_eq!(route(gpu("H100"), gelu(Fp8, Fp8), 8192), LinearRoute::Hopper);
    let others = [
        route(gpu("H100"), gelu(Fp8, Fp8), 22),
        route(gpu("H100"), gelu(Fp8, Model), 8192),
        route(gpu("L40S"), gelu(Fp8, Fp8), 8192),
        route(gpu("H100").batch_invariant(true), gelu(Fp8, Fp8), 8192),
    ];
    assert_eq!(others, [LinearRoute::BlasThenActivate; 4]);
    let with = |activation| LinearShape { epilogue: Epilogue { activation, precision: Fp8 }, ..gelu(Fp8, Fp8) };
    let shapes = [with(Activation::Swiglu), with(Activation::None), gelu(Model, Fp8)];
    assert_eq!(shapes.map(|shape| gpu("H100").rounds_in_gemm(&shape)), [true, false, false]);
}

#[test]
fn attention_rounds_only_many_rows_and_not_with_batch_invariance() {
    assert_eq!([0, 2047, 2048].map(|rows| gpu("H100").rounds_in_attention(rows)), [false, false, true]);
    assert!(!gpu("H100").batch_invariant(true).rounds_in_attention(8192));
}

#[test]
fn a_hoppers_gemm_adds_to_the_stream_only_in_deep_layers_with_full_tiles() {
    use Precision::{Fp8, Int8, Model};
    let down =
        |precision| LinearShape { inputs: 12288, outputs: 3072, precision, bias: true, epilogue: Epilogue::NONE };
    let adds = |routes: Routes, precision, rows| routes.adds_in_gemm(&down(precision), rows);
    assert!(adds(gpu("H100"), Model, 4096) && adds(gpu("H100"), Fp8, 8192));
    let others = [
        adds(gpu("H100"), Model, 1024),
        gpu("H100").adds_in_gemm(&LinearShape { inputs: 3072, ..down(Fp8) }, 8192),
        adds(gpu("H100"), Int8, 8192),
        adds(gpu("L40S"), Fp8, 8192),
        adds(gpu("H100").batch_invariant(true), Fp8, 8192),
    ];
    assert_eq!(others, [false; 5]);
}

#[test]
fn rope_is_fused_for_a_dits_heads_where_the_tiles_fill_a_hopper() {
    use Precision::{Fp8, Int8, Model};
    let (hopper, heads) = (&gpu("H100"), (128, RopePairs::Adjacent));
    let shape = |precision, outputs| LinearShape { outputs, precision, epilogue: Epilogue::NONE, ..SWIGLU };
    let fused = |precision, outputs, rows| hopper.fuses_rope(&shape(precision, outputs), rows, 0, heads, None);
    assert_eq!([Model, Fp8, Int8].map(|precision| fused(precision, 9216, 8192)), [true, true, false]);
    assert_eq!([fused(Fp8, 11_520, 4128), fused(Fp8, 11_520, 1056), fused(Fp8, 9216, 22)], [true, false, false]);
    assert!(!fused(Model, 11_520, 4128) && hopper.fuses_rope(&shape(Model, 11_520), 4128, 3, heads, None));
    let member = |rows, multiprocessors| hopper.fuses_rope(&shape(Model, 2304), rows, 0, heads, multiprocessors);
    assert_eq!([member(4096, Some(108)), member(1024, Some(108)), member(4096, None)], [true, false, false]);
    let others = [
        (hopper, 13, heads),
        (hopper, 0, (64, RopePairs::Adjacent)),
        (hopper, 0, (128, RopePairs::Halves)),
        (&gpu("L40S"), 0, heads),
        (&gpu("H100").batch_invariant(true), 0, heads),
    ];
    for (routes, updates, heads) in others {
        let fuses = |multiprocessors| routes.fuses_rope(&shape(Model, 9216), 8192, updates, heads, multiprocessors);
        assert_eq!([None, Some(108)].map(fuses), [false; 2]);
    }
}

/// The tokens of a tile and the thread blocks of a cluster.
fn transposed(
    routes: &Routes,
    kind: TransposedKind,
    jobs: &[[usize; 2]],
    free: usize,
    is_staggered: bool,
) -> Option<(usize, usize)> {
    let tiling = routes.transposed_tiling(jobs, kind, Multiprocessors::new(132, free, is_staggered));
    tiling.map(|tiling| (tiling.kernel.tokens, tiling.kernel.cluster_blocks))
}

#[test]
fn the_transposed_gemm_takes_the_tiles_that_fill_its_waves() {
    let (hopper, heads) = (&gpu("H100"), |count: usize| 3 * 128 * count);
    let beside = |jobs: &[[usize; 2]], is_staggered| transposed(hopper, TransposedKind::Rope, jobs, 116, is_staggered);
    assert_eq!(beside(&[[1024, heads(6)]; 2], false), Some((176, 2)));
    assert_eq!(beside(&[[4096, heads(6)]; 2], false), Some((256, 1)));
    assert_eq!(beside(&[[1032, heads(7)], [1032, heads(8)]], false), Some((208, 1)));
    assert_eq!([false, true].map(|is_staggered| beside(&[[1032, heads(8)]; 2], is_staggered)), [None, Some((208, 1))]);
    assert_eq!(
        [beside(&[[30, heads(24)]], false), beside(&[[1024, heads(6)]; 9], false), beside(&[[0, 128]], false)],
        [None; 3]
    );

    let swiglu = |routes, rows| transposed(routes, TransposedKind::Swiglu, &[[rows, 20_480]], 132, false);
    assert_eq!([1056, 1088, 1120].map(|rows| swiglu(hopper, rows)), [Some((264, 2)), Some((272, 2)), None]);
    assert_eq!([swiglu(&gpu("L40S"), 1056), swiglu(&gpu("H100").batch_invariant(true), 1056)], [None; 2]);
}

#[test]
fn staggered_projections_have_clusters_and_halve_the_tiles_beyond_their_waves() {
    let tiling = |rows, heads: [usize; 2], is_second| {
        let (jobs, multiprocessors) =
            (heads.map(|heads| [rows, 384 * heads]), Multiprocessors::new(132, 116, is_second));
        let tiling = gpu("H100").staggered_tiling(&jobs, TransposedKind::Rope, multiprocessors).unwrap();
        (tiling.kernel.tokens, tiling.kernel.cluster_blocks, tiling.halved)
    };
    assert_eq!([tiling(1032, [7, 8], false), tiling(1032, [7, 7], true)], [(208, 2, 0); 2]);
    // These are the cases of `a_staggered_projection_halves_its_last_tiles`, which runs them on a GPU.
    assert_eq!([1032, 900].map(|rows| tiling(rows, [8, 8], true)), [(208, 2, 4); 2]);
}

#[test]
fn staggering_never_sends_a_layer_to_the_transposed_gemm() {
    let (hopper, usual, kind) = (gpu("H100"), Multiprocessors::new(132, 124, false), TransposedKind::Rope);
    let shapes = (200..1100).map(|rows| [[rows, 2304]; 4]);
    let left_out: Vec<_> = shapes.filter(|jobs| hopper.transposed_tiling(jobs, kind, usual).is_none()).collect();
    assert!(left_out.iter().any(|jobs| hopper.transposed_tiling(jobs, kind, usual.all_paired()).is_some()));
    assert!(left_out.iter().all(|jobs| hopper.staggered_tiling(jobs, kind, usual).is_none()));
}

#[test]
fn projections_are_staggered_only_if_both_are_one_short_kernel() {
    let staggers = |name, rows: usize, sequences: usize| {
        gpu(name).staggers_projections([&[[rows, 2304]; 2], &vec![[rows / sequences, 2304]; 2 * sequences]], 116)
    };
    assert!(staggers("H100", 1024, 1) && staggers("H100", 1024, 2));
    assert!(
        !staggers("A100", 1024, 1)
            && !staggers("H100", 4096, 1)
            && !staggers("H100", 1024, 6)
            && !staggers("H100", 64, 1)
    );
}

/// These are the shapes of `tests/twins/transposed.rs`.
#[test]
fn the_twins_reach_every_kernel_of_the_transposed_gemm() {
    let alone = |kind, jobs: &[[usize; 2]]| transposed(&gpu("H100"), kind, jobs, 132, false).unwrap();
    let cases =
        [(695, 10, 11), (1220, 7, 7), (995, 10, 11), (525, 20, 21), (805, 11, 11), (835, 11, 11), (980, 11, 11)];
    let found = cases
        .map(|(rows, first, second)| alone(TransposedKind::Rope, &[[rows, 384 * first], [rows - 2, 384 * second]]));
    assert_eq!(found, [(176, 2), (208, 2), (256, 2), (264, 2), (208, 1), (216, 1), (256, 1)]);
    assert_eq!(
        [alone(TransposedKind::Rope, &[[830, 4 * 384]; 8]), alone(TransposedKind::Terms, &[[2305, 24 * 128]])],
        [(208, 2), (216, 1)]
    );
    let found =
        [[1043, 160 * 128], [1085, 65 * 128], [1032, 160 * 128]].map(|job| alone(TransposedKind::Swiglu, &[job]));
    assert_eq!(found, [(264, 2), (272, 2), (264, 2)]);
    let found =
        [[1035, 24 * 128], [1050, 31 * 128], [1032, 31 * 128]].map(|job| alone(TransposedKind::Terms, &[job; 3]));
    assert_eq!(found, [(208, 2), (264, 2), (264, 2)]);
}

#[test]
fn late_queries_are_whole_tiles_or_warpgroups_and_enough_to_be_worth_a_launch() {
    let late = |rows: usize, heads: usize| gpu("H100").queries_to_hide(3 * rows * heads, 4 * rows * heads, rows);
    assert_eq!([late(4096, 6), late(1024, 6), late(1032, 8), late(256, 6)], [1152, 1024, 1024, 0]);
}

#[test]
fn every_gpu_has_int8() {
    for name in ["A100", "RTX 3090", "L40S", "H100", "RTX 5090"] {
        let route = gpu(name).linear(&LinearShape { precision: Precision::Int8, ..SWIGLU }, 4128, false);
        assert_eq!(route.unwrap(), LinearRoute::Int8, "{name}");
    }
}

#[test]
fn a_precision_that_the_gpu_lacks_is_refused_with_its_flag() {
    let fp8 = linear(LinearShape { precision: Precision::Fp8, ..SWIGLU });
    let quantized = |head_size| Operation::Attention(AttentionShape { quantized: true, head_size, ..DIT });
    assert_eq!([refusal(&gpu("L40S"), fp8), refusal(&gpu("H100"), quantized(128))], [None, None]);
    let cases = [
        (gpu("A100"), fp8, "A100 has no FP8: replace --quantization fp8 with --quantization int8"),
        (gpu("L40S"), quantized(128), "L40S has no 8-bit attention: remove --quantize-attention"),
        (gpu("H100"), quantized(64), "the model's are 64: remove --quantize-attention"),
        (gpu("H100").limited_to(Some(Ampere)), fp8, "--quantization int8, or remove --gpu-routes"),
    ];
    for (routes, operation, expected) in cases {
        assert!(refusal(&routes, operation).is_some_and(|message| message.contains(expected)), "{expected}");
    }
}

#[test]
fn a_shape_that_no_kernel_takes_is_refused_by_its_size() {
    let cases = [
        (linear(LinearShape { outputs: 2 * 3420, ..SWIGLU }), "3420 wide"),
        (linear(LinearShape { outputs: 2 * 40_000, ..SWIGLU }), "40000 wide"),
        (Operation::Attention(AttentionShape { head_size: 80, ..DIT }), "heads of 80"),
        (Operation::BiasedAttention { head_size: 128 }, "heads of 128"),
        (Operation::QkNormRope { head_size: 80 }, "heads of 80"),
        (Operation::Norm { width: 20_000 }, "20000 wide"),
        (Operation::Conv { inputs: 4, outputs: 8 }, "4 wide"),
        (Operation::GroupNorm { channels: 4096 }, "4096 wide"),
    ];
    for (operation, expected) in cases {
        assert!(refusal(&gpu("H100"), operation).is_some_and(|message| message.contains(expected)), "{expected}");
    }
    assert!(Routes::new("T4".into(), (7, 5), 40).check(&[]).unwrap_err().to_string().starts_with("T4 has no bf16"));
}

/// Each choice that a layer's rows could change.
fn choices_by_rows(routes: &Routes, shape: &LinearShape, rows: usize) -> (LinearRoute, ShrinkRoute, UpdateRoute) {
    (routes.linear(shape, rows, false).unwrap(), routes.shrink(rows), routes.updated_linear(shape, rows, 3))
}

#[test]
fn batch_invariant_routes_ignore_the_rows() {
    let plain = LinearShape { outputs: 11_520, epilogue: Epilogue::NONE, ..SWIGLU };
    let shapes = [SWIGLU, plain, LinearShape { outputs: 20_480 + 128, ..SWIGLU }];
    let ignore_rows = |routes: &Routes, shape: &LinearShape| {
        (2..9000).all(|rows| choices_by_rows(routes, shape, rows) == choices_by_rows(routes, shape, 1))
    };
    for shape in shapes {
        for precision in [Precision::Model, Precision::Fp8, Precision::Int8] {
            let shape = &LinearShape { precision, ..shape };
            for name in ["L40S", "H100", "B200"] {
                assert!(ignore_rows(&gpu(name).batch_invariant(true), shape), "{name}, {shape:?}");
            }
            assert!(!ignore_rows(&gpu("H100"), shape), "{shape:?}");
        }
    }
}

#[test]
fn batch_invariant_routes_keep_hoppers_kernels_for_any_rows_but_none() {
    let [hopper, ada] = ["H100", "L40S"].map(|name| gpu(name).batch_invariant(true));
    let fused = (LinearRoute::Hopper, ShrinkRoute::Hopper, UpdateRoute::Hopper);
    let portable = (LinearRoute::BlasThenActivate, ShrinkRoute::PortableOneTile, UpdateRoute::Expand);
    assert_eq!([&hopper, &ada].map(|routes| choices_by_rows(routes, &SWIGLU, 1)), [fused, portable]);
    assert_eq!(hopper.linear(&SWIGLU, 0, false).unwrap(), LinearRoute::BlasThenActivate, "TMA takes no empty matrix");
}

#[test]
fn only_batch_invariance_restricts_the_libraries() {
    use BlasRoute::{ByShape, Pinned, PinnedOrder, Quickest};
    let libraries = |routes: Routes| {
        (routes.layer_product(&SWIGLU, 20, None), routes.wide_head_product(), routes.routes_each_sequence())
    };
    for (name, layer, apart) in [("A100", Pinned, false), ("H100", PinnedOrder, false), ("B200", Pinned, true)] {
        assert_eq!(libraries(gpu(name)), (Quickest, Quickest, false), "{name}");
        assert_eq!(libraries(gpu(name).batch_invariant(true)), (layer, ByShape, apart), "{name}");
    }
}

#[test]
fn only_a_short_text_beside_an_image_is_squeezed() {
    use BlasRoute::{PinnedOrder, Quickest, Squeezed};
    let on_side = |routes: Routes| [40, 512].map(|rows| routes.layer_product(&SWIGLU, rows, Some(1024)));
    assert_eq!(on_side(gpu("H100")), [Squeezed(48), Quickest]);
    let beside = |(precision, image_rows)| {
        let shape = LinearShape { inputs: 3072, outputs: 3072, precision, ..SWIGLU };
        gpu("H100").layer_product(&shape, 40, Some(image_rows))
    };
    let cases = [(Precision::Model, 4096), (Precision::Model, 8192), (Precision::Fp8, 1024)];
    assert_eq!(cases.map(beside), [24, 48, 48].map(Squeezed));
    assert_eq!(on_side(gpu("H100").batch_invariant(true)), [PinnedOrder; 2]);
    assert_eq!(on_side(gpu("A100")), [Quickest; 2]);
}
