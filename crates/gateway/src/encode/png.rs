//! PNG, compressed on all cores.
//!
//! The image is cut into strips of rows, each filtered and deflated by itself. A strip ends with a sync flush, which
//! leaves its output on a byte boundary without ending the stream, so the outputs join into one zlib stream, as in
//! pigz. Strips depend only on the image's size, so the file is the same on any machine.
//!
//! The `png` crate compresses on one core. On an AMD EPYC, its `Fast` level takes 4 ms for a 1024x1024 picture and 17 ms
//! for 2048x2048. This module spends three times as long in all, on files that are 7% smaller, but spreads the work: it
//! is slower on two cores, and takes 2 ms for 1024x1024 on a GPU's host. `compare_with_the_png_crate` measures both.

use std::cell::RefCell;
use std::io;

use omni_core::Image;
use rayon::prelude::*;
use zlib_rs::adler32::{adler32, adler32_combine};
use zlib_rs::{Deflate, DeflateConfig, DeflateFlush, Strategy};

/// Large enough that a strip's Huffman tables cost 0.2%, small enough to spread 512x512 pixels over 32 cores.
const STRIP_BYTES: usize = 24 << 10;
/// Deflate, with a 32 KiB window.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x01];
/// An empty block that is marked as the last.
const FINAL_BLOCK: [u8; 2] = [0x03, 0x00];
const FILTER_PAETH: u8 = 4;
/// AUTOMATIC1111's name for the text chunk that holds a picture's settings.
const SETTINGS_KEYWORD: &str = "parameters";
/// A strip is *flat* if at least one in so many of its filtered runs of [`RUN_BYTES`] is all zeros.
const FLAT_SHARE: usize = 8;
const RUN_BYTES: usize = 32;

thread_local! {
    /// Making a stream can take longer than deflating a strip, so each thread keeps its own. Filtered pictures have few matches
    /// that would repay a search. Only flat strips gain even from looking for runs, and the others are a third quicker without.
    static FOR_FLAT: RefCell<Deflate> = stream(Strategy::Rle);
    static FOR_DETAILED: RefCell<Deflate> = stream(Strategy::HuffmanOnly);
}

fn stream(strategy: Strategy) -> RefCell<Deflate> {
    // Negative bits mean no header.
    Deflate::new_with_config(DeflateConfig { level: 1, window_bits: -15, strategy, ..DeflateConfig::default() }).into()
}

struct Strip {
    deflated: Vec<u8>,
    /// The checksum and length of the filtered rows.
    adler: u32,
    length: u64,
}

pub fn write(file: &mut Vec<u8>, image: &Image, settings: Option<&str>) -> Result<(), png::EncodingError> {
    let stride = 3 * image.size.width as usize;
    let strip_bytes = STRIP_BYTES.next_multiple_of(stride);
    let blank = vec![0; stride];
    let strips = image.rgb.par_chunks(strip_bytes).with_max_len(1).enumerate().map(|(index, rows)| {
        let above = if index == 0 { &blank } else { &image.rgb[index * strip_bytes - stride..][..stride] };
        let filtered = filter(above, rows);
        let stream = if is_flat(&filtered) { &FOR_FLAT } else { &FOR_DETAILED };
        stream.with_borrow_mut(|stream| deflate(stream, &filtered))
    });
    // Even a single strip goes to rayon's pool: deflating leaves megabytes in a thread's heap, and the number of tokio's
    // blocking threads, which call this, is not bounded.
    let strips = rayon::scope(|_| strips.collect::<io::Result<Vec<_>>>())?;
    let adler = strips.iter().fold(1, |adler, strip| adler32_combine(adler, strip.adler, strip.length));

    file.reserve(strips.iter().map(|strip| strip.deflated.len() + 12).sum::<usize>() + 128);
    let mut encoder = png::Encoder::new(file, image.size.width, image.size.height);
    encoder.set_color(png::ColorType::Rgb);
    let is_latin_1 = |letter| matches!(letter, '\n' | ' '..='~' | '\u{a0}'..='\u{ff}');
    match settings {
        Some(text) if text.chars().all(is_latin_1) => encoder.add_text_chunk(SETTINGS_KEYWORD.into(), text.into())?,
        Some(text) => encoder.add_itxt_chunk(SETTINGS_KEYWORD.into(), text.into())?,
        None => {}
    }
    let mut writer = encoder.write_header()?;
    writer.write_chunk(png::chunk::IDAT, &ZLIB_HEADER)?;
    for strip in &strips {
        writer.write_chunk(png::chunk::IDAT, &strip.deflated)?;
    }
    writer.write_chunk(png::chunk::IDAT, &[&FINAL_BLOCK[..], &adler.to_be_bytes()].concat())?;
    writer.finish()
}

/// Replaces each byte with its difference from Paeth's prediction, and starts each row with the filter's number.
fn filter<'a>(mut above: &'a [u8], rows: &'a [u8]) -> Vec<u8> {
    let mut filtered = Vec::with_capacity(rows.len() + rows.len() / above.len());
    for row in rows.chunks(above.len()) {
        filtered.push(FILTER_PAETH);
        filtered.extend(row[..3].iter().zip(above).map(|(byte, up)| byte.wrapping_sub(*up)));
        let neighbours = row.iter().zip(&above[3..]).zip(above).map(|((left, up), corner)| paeth(*left, *up, *corner));
        filtered.extend(row[3..].iter().zip(neighbours).map(|(byte, predicted)| byte.wrapping_sub(predicted)));
        above = row;
    }
    filtered
}

/// Whichever neighbour is nearest to `left + up - corner`.
fn paeth(left: u8, up: u8, corner: u8) -> u8 {
    let (across, down) = (i16::from(up) - i16::from(corner), i16::from(left) - i16::from(corner));
    let (to_left, to_up, to_corner) = (across.abs(), down.abs(), (across + down).abs());
    let other = if to_up <= to_corner { up } else { corner };
    if to_left <= to_up.min(to_corner) { left } else { other }
}

fn is_flat(filtered: &[u8]) -> bool {
    let (runs, _) = filtered.as_chunks::<RUN_BYTES>();
    FLAT_SHARE * runs.iter().filter(|&&run| run == [0; RUN_BYTES]).count() >= runs.len()
}

fn deflate(stream: &mut Deflate, filtered: &[u8]) -> io::Result<Strip> {
    stream.reset();
    let mut deflated = vec![0; zlib_rs::compress_bound(filtered.len()) + 64];
    let status = stream.compress(filtered, &mut deflated, DeflateFlush::SyncFlush);
    status.map_err(|error| io::Error::other(error.as_str()))?;
    if stream.total_out() as usize == deflated.len() {
        return Err(io::Error::other("a strip outgrew its buffer"));
    }
    // A copy lets the next strip reuse the larger buffer, which spares it the system's page faults.
    let deflated = deflated[..stream.total_out() as usize].to_vec();
    Ok(Strip { deflated, adler: adler32(1, filtered), length: filtered.len() as u64 })
}

#[cfg(test)]
mod tests {
    use omni_core::Size;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_strict_decoder_reads_back_every_pixel() {
        let mut rng = rand::rngs::StdRng::seed_from_u64(0);
        // Less than a strip, exactly two, several and a part, and rows longer than a strip.
        for (width, height) in [(16, 16), (1024, 16), (333, 517), (40_000, 3)] {
            for brightest in [0, 3, 255] {
                let rgb = (0..3 * width * height).map(|_| rng.random_range(0..=brightest)).collect();
                let image = Image { size: Size { width, height }, rgb };
                let mut file = Vec::new();
                write(&mut file, &image, None).unwrap();

                let mut decoder = png::Decoder::new(io::Cursor::new(file));
                decoder.ignore_checksums(false);
                let mut decoded = vec![0; image.rgb.len()];
                decoder.read_info().unwrap().next_frame(&mut decoded).unwrap();
                assert!(decoded == image.rgb, "{width}x{height}, bytes up to {brightest}");
            }
        }
    }

    #[test]
    fn a_plain_background_takes_almost_no_room() {
        let bytes = |image: &Image| {
            let mut file = Vec::new();
            write(&mut file, image, None).unwrap();
            file.len() as f64
        };
        let full = picture(512, 3.0);
        let rgb = full.rgb.chunks(3 * 512).flat_map(|row| [&row[..3 * 128], &[255; 3 * 384]].concat()).collect();
        assert!(bytes(&Image { size: full.size, rgb }) < 0.3 * bytes(&full));
    }

    #[test]
    fn a_file_does_not_depend_on_what_its_threads_wrote_before() {
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let written = |grain| {
            let mut file = Vec::new();
            one_thread.install(|| write(&mut file, &picture(200, grain), None)).unwrap();
            file
        };
        let [first, other, again] = [3.0, 0.0, 3.0].map(written);
        assert!(first == again && first != other);
    }

    /// Waves of several lengths under grain of up to `grain` levels. A grain of 3 compresses about as a photograph does.
    fn picture(side: u32, grain: f32) -> Image {
        let mut rng = rand::rngs::StdRng::seed_from_u64(0);
        let value = |index: u32| {
            let (x, y, channel) = ((index / 3 % side) as f32, (index / 3 / side) as f32, (index % 3) as f32);
            let waves =
                70.0 * (x / 90.0 + channel).sin() * (y / 130.0).cos() + 25.0 * (x / 7.0).sin() * (y / 5.0).sin();
            (128.0 + waves + rng.random_range(-grain..=grain)).rem_euclid(256.0) as u8
        };
        Image { size: Size { width: side, height: side }, rgb: (0..3 * side * side).map(value).collect() }
    }

    fn write_with_the_crate(file: &mut Vec<u8>, image: &Image, compression: png::Compression) {
        let mut encoder = png::Encoder::new(file, image.size.width, image.size.height);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(compression);
        encoder.write_header().unwrap().write_image_data(&image.rgb).unwrap();
    }

    /// Prints the least time of 25 runs. With one thread, that is also the CPU time.
    #[test]
    #[ignore = "a benchmark: cargo test --release -p omni-gateway --lib -- --ignored --nocapture png"]
    fn compare_with_the_png_crate() {
        type Encoder<'a> = &'a dyn Fn(&mut Vec<u8>, &Image);
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let all_threads = format!("ours, {} threads", rayon::current_num_threads());
        let encoders: [(&str, Encoder<'_>); 4] = [
            (&all_threads, &|file, image| write(file, image, None).unwrap()),
            ("ours, 1 thread", &|file, image| one_thread.install(|| write(file, image, None).unwrap())),
            ("png, Fast", &|file, image| write_with_the_crate(file, image, png::Compression::Fast)),
            ("png, Fastest", &|file, image| write_with_the_crate(file, image, png::Compression::Fastest)),
        ];
        for (side, grain) in [(512, 3.0), (1024, 3.0), (2048, 3.0), (1024, 128.0), (2048, 128.0)] {
            let image = picture(side, grain);
            for (name, encode) in encoders {
                let run = |_| {
                    let (mut file, start) = (Vec::new(), std::time::Instant::now());
                    encode(&mut file, &image);
                    (start.elapsed(), file.len())
                };
                let (time, bytes) = (0..25).map(run).min().unwrap();
                println!("{} grain {grain:3}  {name:17} {time:>9.1?} {:>6} kB", image.size, bytes / 1000);
            }
        }
    }
}
