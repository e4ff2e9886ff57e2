//! Seeded property tests: on random layouts and shapes, ranks on threads must together give what one rank gives.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use omni_backend::{
    Backend, Conv, Epilogue, Error, FeatureMap, GroupNorm, Linear, Packing, Precision, Result, RopePairs, Tensor,
    Update,
};
use omni_core::DiffusionParallelConfig as Config;
use omni_cpu::{CPU, Cpu, Matrix, Messages, Wire};
use rand::prelude::*;

use crate::*;

const CASES: u64 = 60;

struct Channels(Vec<Sender<Vec<f32>>>, Vec<Receiver<Vec<f32>>>);

impl Wire for Channels {
    fn send(&self, peer: usize, values: Vec<f32>) -> Result<()> {
        self.0[peer].send(values).map_err(|error| Error::Device(error.to_string()))
    }

    fn receive(&self, peer: usize) -> Result<Vec<f32>> {
        self.1[peer].recv_timeout(Duration::from_secs(30)).map_err(|error| Error::Device(error.to_string()))
    }
}

/// What `work` gives on each rank of the layout.
fn on_ranks<T: Send>(config: Config, work: impl Fn(&Rank<Cpu>) -> T + Sync) -> Vec<T> {
    let mut wires: Vec<_> = (0..config.replica_ranks()).map(|_| Channels(Vec::new(), Vec::new())).collect();
    for (from, to) in (0..wires.len()).flat_map(|from| (0..config.replica_ranks()).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        wires[from].0.push(sender);
        wires[to].1.push(receiver);
    }
    thread::scope(|scope| {
        let work = &work;
        let start =
            |(index, wire)| scope.spawn(move || work(&Rank::new(CPU, Box::new(Messages::new(wire)), config, index)));
        let ranks: Vec<_> = wires.into_iter().enumerate().map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn random(rng: &mut StdRng, rows: usize, cols: usize) -> Matrix {
    let values: Vec<f32> = (0..rows * cols).map(|_| rng.random_range(-0.6..0.7)).collect();
    CPU.upload(&values, cols, Precision::Full).unwrap()
}

#[track_caller]
fn assert_same(found: &Matrix, expected: &Matrix, case: impl std::fmt::Debug) {
    assert_eq!((found.rows(), found.cols()), (expected.rows(), expected.cols()), "{case:?}");
    let (found, expected) = (CPU.download(found).unwrap(), CPU.download(expected).unwrap());
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * (1.0 + b.abs())), "{case:?}");
}

fn ranks(count: usize) -> Config {
    Config { ulysses_degree: count, vae_patch_parallel_size: count, ..Config::SINGLE }
}

#[test]
fn shares_are_in_order_complete_and_even() {
    for (total, parts) in (0..40).flat_map(|total| (1..12).map(move |parts| (total, parts))) {
        let shares: Vec<_> = (0..parts).map(|index| split(total, parts, index)).collect();
        assert!(shares.iter().cloned().flatten().eq(0..total));
        assert!(shares.iter().all(|share| share.len() + 1 >= shares[0].len() && share.len() <= shares[0].len()));
    }
}

#[test]
fn every_member_sees_the_same_groups() {
    let config =
        Config { cfg_parallel_size: 2, ring_degree: 2, ulysses_degree: 3, tensor_parallel_size: 2, ..Config::SINGLE };
    for group in [Topology::tensor, Topology::ulysses, Topology::ring, Topology::sequence, Topology::cfg] {
        for index in 0..config.replica_ranks() {
            let own = group(Topology { config, index });
            for member in 0..own.size {
                let theirs = group(Topology { config, index: own.rank(member) });
                assert_eq!((theirs.me, theirs.rank(own.me)), (member, index));
            }
        }
    }
}

#[test]
fn all_reduce_sums_alike_everywhere() {
    for (count, rows, cols) in [(2, 3, 8), (5, 2, 8), (3, 1001, 600), (4, 2, 300_000)] {
        let term = |index| random(&mut StdRng::seed_from_u64(index as u64), rows, cols);
        let sums =
            on_ranks(ranks(count), |rank| rank.all_reduce(rank.topology.ulysses(), term(rank.topology.index)).unwrap());
        let expected = (1..count).fold(term(0), |sum, index| CPU.add_scaled(&sum, &term(index), 1.0).unwrap());
        assert!(sums.iter().all(|sum| CPU.download(sum).unwrap() == CPU.download(&expected).unwrap()));

        let in_chunks = on_ranks(Config { chunk_tokens: Some(1), ..ranks(count) }, |rank| {
            let own = term(rank.topology.index);
            rank.all_reduce_in_chunks(rank.topology.ulysses(), [rows, cols], |rows| Result::Ok(own.slice_rows(rows)))
        });
        assert!(
            in_chunks.into_iter().all(|sum| CPU.download(&sum.unwrap()).unwrap() == CPU.download(&expected).unwrap())
        );
    }
}

#[test]
fn an_enclosed_sum_travels_with_the_next_exchange_or_else_by_itself() {
    let term = |index| random(&mut StdRng::seed_from_u64(index as u64), 3, 8);
    let expected = (1..3).fold(term(0), |sum, index| CPU.add_scaled(&sum, &term(index), 1.0).unwrap());
    for has_company in [true, false] {
        on_ranks(ranks(3), |rank| {
            let (group, sum) = (rank.topology.ulysses(), CPU.empty(3, 8, Precision::Full).unwrap());
            let enclosed = EnclosedSum::new(rank, group, &term(group.me), sum.clone()).unwrap();
            let (company, arriving) = (term(9 + group.me), CPU.empty(3, 8, Precision::Full).unwrap());
            let pass_on =
                || rank.exchange(group, [(group.after(1), company.clone())], [(group.before(1), arriving.clone())]);
            if has_company {
                pass_on().unwrap();
            }
            enclosed.finish().unwrap();
            assert_eq!(CPU.download(&sum).unwrap(), CPU.download(&expected).unwrap());
            assert_eq!(format!("{:?}", pass_on().unwrap()), "ExchangeId(2)");
            rank.wait().unwrap();
            assert_same(&arriving, &term(9 + group.before(1)), has_company);
        });
    }
}

/// A projection that may have an adapter, which adds a multiple of each token's first feature to the last sequence.
struct TestLayer<'a> {
    projection: &'a Linear<Matrix>,
    tokens: &'a Tokens,
    is_adapted: bool,
}

impl QkvLayer<Matrix> for TestLayer<'_> {
    fn columns(&self, columns: Range<usize>) -> Result<Linear<Matrix>> {
        Ok(self.projection.outputs(columns))
    }

    fn is_adapted(&self) -> bool {
        self.is_adapted
    }

    fn updates(&self, x: &Matrix, packing: Option<Packing>, columns: &Range<usize>) -> Result<Vec<Update<Matrix>>> {
        let (packing, sequences) = (packing.unwrap_or_else(|| self.tokens.packing.clone()), self.tokens.sequences());
        let up = || self.projection.weight.slice_rows(columns.clone()).slice_cols(1..2);
        let update = |rows: Range<usize>| Update {
            first_row: rows.start,
            first_output: 0,
            shrunk: x.slice_rows(rows).slice_cols(0..1),
            up: up(),
        };
        let last_sequences = packing.sequences().skip(sequences - 1).step_by(sequences);
        Ok(last_sequences.filter(|rows| self.is_adapted && !rows.is_empty()).map(update).collect())
    }
}

/// Attention over one or two streams, with every head and token gathered back: for each stream, for each sequence. The second
/// stream is common wherever it can be.
fn attention(rank: &Rank<Cpu>, seed: u64, heads: usize, streams: &[Vec<usize>]) -> Vec<Matrix> {
    const SIZE: usize = 4;
    let (rng, topology, width) = (&mut StdRng::seed_from_u64(seed), rank.topology, heads * SIZE);
    let (group, split) = (topology.sequence(), Heads::spread(topology, heads, SIZE));
    let stack = |parts: Vec<Matrix>| CPU.concat(&parts, Precision::Full).unwrap();
    let mut stream = |(index, lengths): (usize, &Vec<usize>)| {
        let common = Tokens::common(topology, lengths.iter().copied()).filter(|_| index == 1);
        let group = if common.is_some() { Group::ALONE } else { group };
        let tokens = common.unwrap_or_else(|| Tokens::spread(topology, lengths.iter().map(|&length| [length])));
        let [x, rotations] = [width, SIZE].map(|cols| {
            stack(lengths.iter().map(|&length| random(rng, length, cols).slice_rows(group.share(length))).collect())
        });
        let [weight, bias] = [width, 1].map(|cols| {
            let whole = [(); 3].map(|()| random(rng, width, cols));
            stack(
                split
                    .weight_rows()
                    .flat_map(|rows| whole.iter().zip(rows).map(|(x, rows)| x.slice_rows(rows)))
                    .collect(),
            )
        });
        let (projection, norms) = (Linear { weight, bias: Some(bias) }, Some(random(rng, 2, SIZE)));
        let layout =
            HeadLayout { heads: split.clone(), norms, eps: 1e-3, pairs: RopePairs::Adjacent, quantized: false };
        let out = Linear { weight: random(rng, width, width).slice_cols(split.features()), bias: None };
        (x, rotations, tokens, projection, layout, out)
    };
    let held: Vec<_> = streams.iter().enumerate().map(&mut stream).collect();
    let is_chunked = held.iter().any(|(_, _, tokens, ..)| tokens.are_chunked());
    let table = |index: usize, tokens: &Tokens, own| {
        if index == 0 || is_chunked { gather_rotations(rank, tokens, own).unwrap() } else { Vec::new() }
    };
    let tables: Vec<_> =
        held.iter().enumerate().map(|(index, (_, own, tokens, ..))| table(index, tokens, own)).collect();
    let attended: Vec<Vec<_>> = if is_chunked {
        let inputs = held.iter().zip(&tables).map(|((x, _, tokens, projection, layout, _), rotations)| {
            let send = |(chunk, rows)| SharedChunk::send(rank, tokens, chunk, x.slice_rows(rows)).unwrap();
            GatheredInput {
                chunks: tokens.chunks().enumerate().map(send).collect(),
                layer: Box::new(TestLayer { projection, tokens, is_adapted: seed.is_multiple_of(3) }),
                rotations,
                tokens,
                layout,
            }
        });
        attend_gathered(rank, inputs.collect()).unwrap()
    } else {
        let inputs =
            held.iter().zip(&tables).map(|((x, rotations, tokens, projection, layout, _), group_rotations)| {
                AttentionInput {
                    x,
                    layer: Box::new(TestLayer { projection, tokens, is_adapted: seed.is_multiple_of(3) }),
                    group_rotations,
                    may_overlap: seed.is_multiple_of(2),
                    wanted: Precision::Model,
                    rotations,
                    tokens,
                    layout,
                }
            });
        let attended = match &inputs.collect::<Vec<_>>()[..] {
            [image, text] if text.tokens.are_common => {
                let enter = |fill: FillText<'_, Matrix>| fill(text);
                attend_with_common_text(rank, image, CommonText { tokens: text.tokens, may_overlap: true, enter })
            }
            inputs => attend(rank, inputs, false),
        };
        attended.unwrap().into_iter().map(|whole| vec![whole]).collect()
    };
    let mut shares = Vec::new();
    for ((chunks, (_, _, tokens, .., out)), lengths) in attended.into_iter().zip(&held).zip(streams) {
        let mixed = &stack(chunks.into_iter().map(|chunk| chunk.wait(rank).unwrap()).collect());
        let output = rank.all_reduce(topology.tensor(), CPU.linear(mixed, out, Epilogue::NONE).unwrap()).unwrap();
        let share = |(rows, &total)| {
            let own: Matrix = output.slice_rows(rows);
            Share { own: if tokens.are_common { own.slice_rows(group.share(total)) } else { own }, total, rows_each: 1 }
        };
        shares.extend(tokens.packing.sequences().zip(lengths).map(share));
    }
    rank.all_gather(group, &shares).unwrap()
}

#[test]
fn attention_is_the_same_on_any_layout() {
    for (seed, chunked) in (0..CASES).flat_map(|seed| [(seed, false), (seed, true), (CASES + seed, false)]) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (heads, sequences) = (rng.random_range(1..9), rng.random_range(1..4));
        let config = Config {
            ulysses_degree: rng.random_range(if chunked { 2..5 } else { 1..8 }),
            chunk_tokens: chunked.then(|| rng.random_range(1..4)),
            has_slow_links: rng.random_bool(0.3),
            ring_degree: rng.random_range(1..4),
            tensor_parallel_size: rng.random_range(1..=heads.min(2)),
            ..Config::SINGLE
        };
        // Only Ulysses by itself has common texts, so a third of the cases are that.
        let config = if seed >= CASES { ranks(config.ulysses_degree) } else { config };
        let longest = *[3, 40, 160].choose(rng).unwrap();
        let streams: Vec<Vec<usize>> = (0..rng.random_range(1..3))
            .map(|_| (0..sequences).map(|_| rng.random_range(1..longest)).collect())
            .collect();
        assert_attends_as_one_rank(config, seed, heads, &streams);
    }
}

#[test]
fn attention_is_the_same_on_ranks_that_have_no_tokens_of_a_stream() {
    for (seed, ulysses_degree, ring_degree) in (0..6).flat_map(|seed| [(seed, 2, 2), (seed, 4, 2), (seed, 7, 1)]) {
        let config = Config { ulysses_degree, ring_degree, ..Config::SINGLE };
        for streams in [&[vec![8], vec![1]][..], &[vec![1], vec![8]], &[vec![2, 1]]] {
            assert_attends_as_one_rank(config, seed, 6, streams);
        }
    }
}

fn assert_attends_as_one_rank(config: Config, seed: u64, heads: usize, streams: &[Vec<usize>]) {
    let expected = attention(&Rank::alone(CPU, Config::SINGLE), seed, heads, streams);
    for outputs in on_ranks(config, |rank| attention(rank, seed, heads, streams)) {
        outputs
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_same(found, expected, (config, heads, streams)));
    }
}

#[test]
fn any_few_neighbours_have_about_as_many_heads_as_any_others_and_the_first_has_the_most() {
    for (total, members) in (1..40).flat_map(|total| (2..9).map(move |members| (total, members))) {
        let heads = Heads::spread(Topology { config: ranks(members), index: 0 }, total, 1);
        assert!((0..members).flat_map(|member| heads.attended_by(member)).eq(0..total));
        for few in 1..members {
            let from = |first: usize| {
                (first..first + few).map(|member| heads.attended_by(member % members).len()).sum::<usize>()
            };
            assert!(
                (1..members).all(|first| from(first) <= from(0) && from(first) + 1 >= from(0)),
                "{total} {members}"
            );
        }
    }
}

/// Every operation of a strip, in a decoder that doubles the size and keeps four channels.
fn decoder(strip: &Strip<'_, Cpu>, x: FeatureMap<Matrix>) -> Result<FeatureMap<Matrix>> {
    let rng = &mut StdRng::seed_from_u64(0);
    let mut conv =
        |outputs, side| Conv { weight: random(rng, outputs, side * side * 4), bias: random(rng, outputs, 1), side };
    let (first, qkv, last) = (conv(4, 3), conv(12, 1), conv(4, 3));
    let norm = GroupNorm { groups: 2, weight: random(rng, 1, 4), bias: random(rng, 1, 4), eps: 0.1, silu: true };
    let x = strip.upsample(strip.conv(&x, &first, None)?, &last)?;
    let mixed = x.with(strip.attention(&strip.conv(&x, &qkv, None)?)?);
    strip.conv(&strip.group_norm(&strip.conv(&x, &first, Some(&mixed.values))?, &norm)?, &last, None)
}

/// An encoder that quarters the size and keeps four channels. Its convolutions read the halos that downsampling leaves.
fn encoder(strip: &Strip<'_, Cpu>, x: FeatureMap<Matrix>) -> Result<FeatureMap<Matrix>> {
    let rng = &mut StdRng::seed_from_u64(1);
    let conv = Conv { weight: random(rng, 4, 9 * 4), bias: random(rng, 4, 1), side: 3 };
    let x = decoder(strip, strip.downsample(x, &conv)?)?;
    strip.conv(&strip.downsample(strip.downsample(x, &conv)?, &conv)?, &conv, None)
}

#[test]
fn decoding_and_encoding_are_the_same_on_any_number_of_ranks() {
    type Network = fn(&Strip<'_, Cpu>, FeatureMap<Matrix>) -> Result<FeatureMap<Matrix>>;
    let networks: [(Network, usize, usize); 2] = [(decoder, 1, 2), (encoder, 4, 1)];
    for (seed, (network, input, output)) in (0..CASES).flat_map(|seed| networks.map(|network| (seed, network))) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (count, rows, cols, tiled): (usize, usize, usize, bool) =
            (rng.random_range(2..7), rng.random_range(1..12), rng.random_range(1..9), rng.random());
        let (height, width) = (input * rows, input * cols);
        let x = &FeatureMap { values: random(rng, height * width, 4), height, width };
        let run = |rank: &Rank<Cpu>| {
            let (group, tiling) = (rank.topology.vae().unwrap(), Tiling { side: 4, stride: 3 });
            if tiled {
                run_tiles(rank, group, tiling, Scaling { input, output, channels: 4 }, x, network)
            } else {
                Strip::run(rank, group, x, input, network)
            }
            .unwrap()
        };
        let (found, expected) = (on_ranks(ranks(count), run), run(&Rank::alone(CPU, Config::SINGLE)).unwrap());
        assert_same(&found[0].as_ref().unwrap().values, &expected.values, (count, height, width, input, tiled));
        assert!(found[1..].iter().all(Option::is_none));
    }
}

#[test]
fn a_broadcast_gives_every_rank_the_tensors_of_the_first() {
    let tensors = |index: usize| {
        let rng = &mut StdRng::seed_from_u64(index as u64);
        [1, 3].map(|rows| random(rng, rows, 8))
    };
    let found = on_ranks(Config { cfg_parallel_size: 2, ..ranks(2) }, |rank| {
        let own = tensors(rank.topology.index);
        rank.broadcast(rank.topology.replica(), &own.each_ref()).unwrap();
        own.map(|x| CPU.download(&x).unwrap())
    });
    assert_eq!(found, vec![tensors(0).map(|x| CPU.download(&x).unwrap()); 4]);
}
