//! Getting values onto the GPU, and the memory that they take.

use omni_backend::{Backend, Dtype, Epilogue, Error, Linear, Overlap, Precision, StoredRows, Transport, Weight};
use omni_cuda::{Cuda, EmulatedLinks, GpuTensor, Options};

use crate::harness::{Inputs, gpu, gpu_with};

/// Whole numbers that bf16 holds exactly, with a period that divides no size here.
fn pattern(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 251) as f32).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn weights_arrive_whole_in_many_pieces() {
    let (gpu, values) = (gpu(), pattern(5000 * 1032));
    let part = |rows| StoredRows::matrix(bytemuck::cast_slice(&values), Dtype::F32, rows, 1032);
    let loaded = gpu.load(&[Weight::stack(vec![part(1)]), Weight::stack(vec![part(5000), part(3)])], &|_| ()).unwrap();
    assert!(gpu.download(&loaded[0]).unwrap() == values[..1032]);
    assert!(gpu.download(&loaded[1]).unwrap() == [&values[..], &values[..3 * 1032]].concat());
}

#[test]
#[ignore = "needs a GPU"]
fn an_upload_may_be_larger_than_the_staging_buffer() {
    let (gpu, values) = (gpu(), pattern(13_000_000));
    assert!(gpu.download(&gpu.upload(&values, 1000, Precision::Full).unwrap()).unwrap() == values);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_is_reused_and_running_out_is_survived() {
    let gpu = open(false);
    let mut random = Inputs::new(&gpu);
    let (x, layer) = (random.model(4096, 8), Linear { weight: random.weight(4096, 8), bias: None });
    let work = || gpu.download(&gpu.silu(&gpu.linear(&x, &layer, Epilogue::NONE).unwrap()).unwrap()).unwrap();
    let (first, held) = (work(), gpu.peak_bytes());

    let tall = random.model(1 << 20, 8);
    assert!(matches!(
        gpu.linear(&tall, &Linear { weight: tall.clone(), bias: None }, Epilogue::NONE),
        Err(Error::OutOfMemory { .. })
    ));
    drop(tall);
    assert!(work() == first);
    assert!(held >= 64 << 20 && gpu.peak_bytes() == held);
}

fn open(plain_allocations: bool) -> Cuda {
    gpu_with(Options { plain_allocations, ..Options::default() })
}

fn layer_of(gpu: &Cuda, rows: usize) -> Vec<f32> {
    let mut random = Inputs::new(gpu);
    let (x, layer) = (random.model(rows, 8), Linear { weight: random.weight(4096, 8), bias: None });
    gpu.download(&gpu.silu(&gpu.linear(&x, &layer, Epilogue::NONE).unwrap()).unwrap()).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn plain_allocations_change_no_value() {
    let [mapped, plain] = [false, true].map(open);
    for rows in [100, 4096, 7, 6001] {
        assert!(layer_of(&plain, rows) == layer_of(&mapped, rows), "{rows} rows");
    }
}

/// The driver refuses an allocation here, which compute-sanitizer would count as an error.
#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_make_plain_allocations_be_given_back() {
    let plain = open(true);
    let (first, held) = (layer_of(&plain, 4096), plain.peak_bytes());
    let tall = Inputs::new(&plain).model(1 << 20, 8);
    let square = plain.linear(&tall, &Linear { weight: tall.clone(), bias: None }, Epilogue::NONE);
    assert!(matches!(square, Err(Error::OutOfMemory { .. })));
    assert!(plain.peak_bytes() < held);
    assert!(layer_of(&plain, 4096) == first);
}

#[test]
#[ignore = "needs a GPU"]
fn weights_that_were_freed_do_not_add_to_the_peak() {
    let (gpu, bytes) = (&crate::harness::gpu(), [0; 64]);
    let load = || gpu.load(&[Weight::stack(vec![StoredRows::matrix(&bytes, Dtype::Bf16, 4, 8)])], &|_| ()).unwrap();
    let (before, _kept) = (gpu.peak_bytes(), load());
    (0..3).for_each(|_| drop(load()));
    assert_eq!(gpu.peak_bytes() - before, 2 * bytes.len());
}

/// Both pieces of work free tensors of one size as they go, which the other would take if it could.
#[test]
#[ignore = "needs a GPU"]
fn concurrent_work_gives_the_bits_that_it_does_in_turn() {
    // On Hopper, minor work of the fewer rows has kernels of its own.
    [20, 300].into_iter().for_each(in_turn_and_together);
}

fn in_turn_and_together(rows: usize) {
    let gpu = &open(false);
    let mut random = Inputs::new(gpu);
    let (inputs, weight) = ([(); 2].map(|()| random.model(rows, 4096)), random.weight(4096, 4096));
    let layer = &Linear { weight, bias: None };
    let work = |x: &mut GpuTensor| (0..8).try_for_each(|_| gpu.linear(x, layer, Epilogue::NONE).map(|next| *x = next));
    let [in_turn, together] = [false, true].map(|at_once| {
        let [mut minor, mut major] = inputs.each_ref().map(|x| gpu.silu(x).unwrap());
        let outcome = gpu.concurrently_if(at_once, || work(&mut minor), || work(&mut major));
        gpu.download(&outcome.and_then(|()| gpu.concat(&[minor, major], Precision::Model)).unwrap()).unwrap()
    });
    assert!(in_turn == together && in_turn.iter().any(|&value| value != 0.0));
}

/// The minor work is long and the major work is nothing, so whatever failed to wait would read NaN.
#[test]
#[ignore = "needs a GPU"]
fn exchanges_and_later_minor_work_follow_an_open_overlap() {
    let gpu = &gpu();
    let (mut random, links) = (Inputs::new(gpu), EmulatedLinks::new(gpu, 1e12).unwrap());
    let x = random.model(8000, 4096);
    let [scratch, written, received, copied] = &[(); 4].map(|()| gpu.empty(8000, 4096, Precision::Model).unwrap());
    let copy = |to: &GpuTensor, from: &GpuTensor| gpu.copy(&[(to.clone(), from.clone())]);
    let long_work = || (0..500).try_for_each(|_| copy(scratch, &x)).and_then(|()| copy(written, &x));
    gpu.overlap(Overlap::Open, long_work, || Ok(())).unwrap();
    // Emulated links deliver what was sent.
    links.exchange(vec![(1, written.clone())], vec![(1, received.clone())]).unwrap();
    gpu.concurrently(|| copy(copied, written), || gpu.overlap(Overlap::Staggered, || Ok(()), || Ok(()))).unwrap();
    links.wait().unwrap();
    let [expected, received, copied] = [&x, received, copied].map(|x| gpu.download(x).unwrap());
    assert!(received == expected && copied == expected);
}

/// One stream at a time has long work and the others have none, so whatever failed to wait for that stream would be too early.
#[test]
#[ignore = "needs a GPU"]
fn copies_and_uploads_follow_whichever_stream_ends_last() {
    let gpu = &open(false);
    let (mut random, links) = (Inputs::new(gpu), EmulatedLinks::new(gpu, 1e12).unwrap());
    let copy = |to: &GpuTensor, from: &GpuTensor| gpu.copy(&[(to.clone(), from.clone())]);
    for (slow, uploads) in ["side", "staggered", "exchanges"].into_iter().flat_map(|slow| [(slow, false), (slow, true)])
    {
        let (x, mut source) = (gpu.empty(16_000, 4096, Precision::Model).unwrap(), Some(random.model(100, 4096)));
        let expected = gpu.download(source.as_ref().unwrap()).unwrap();
        let [scratch, written] = &[&x, source.as_ref().unwrap()].map(|like| gpu.silu(like).unwrap());
        let zeros = vec![0.0; expected.len()];
        let work = |stream| match (stream == slow, source.as_ref().unwrap()) {
            (false, _) => Ok(()),
            (true, source) if stream == "exchanges" => {
                (0..100).try_for_each(|_| links.exchange(vec![(1, x.clone())], vec![(1, scratch.clone())]))?;
                links.exchange(vec![(1, source.clone())], vec![(1, written.clone())])
            }
            (true, source) => (0..500).try_for_each(|_| copy(scratch, &x)).and_then(|()| copy(written, source)),
        };
        let staggered = || gpu.overlap(Overlap::Staggered, || work("staggered"), || work("exchanges"));
        gpu.concurrently(|| work("side"), staggered).and_then(|()| links.wait()).unwrap();
        if uploads {
            // The upload takes over the memory that the slow work reads last.
            drop(source.take());
            gpu.upload(&zeros, 4096, Precision::Model).unwrap();
        }
        let found = gpu.concat(std::slice::from_ref(written), Precision::Full).unwrap();
        assert!(gpu.download(&found).unwrap() == expected, "{slow}, {uploads}");
    }
}
