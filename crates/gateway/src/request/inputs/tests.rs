use base64_simd::STANDARD;
use omni_core::{AreaRule, Fitting, Image, Job};
use serde_json::{Value, json};
use uuid::Uuid;

use super::*;
use crate::request::tests::z_image;
use crate::{Format, Offer, RequestFields, encode};

const fn size(width: u32, height: u32) -> Size {
    Size { width, height }
}

fn grey(width: u32, height: u32, shade: fn(u32, u32) -> u8) -> Image {
    let rgb = (0..height).flat_map(|y| (0..width).flat_map(move |x| [shade(x, y); 3])).collect();
    Image { size: size(width, height), rgb }
}

pub fn png(width: u32, height: u32, shade: fn(u32, u32) -> u8) -> Vec<u8> {
    Format::Png.encode(&grey(width, height, shade), None).unwrap()
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode_to_string(file))
}

fn white(width: u32, height: u32) -> String {
    url(&png(width, height, |_, _| 255))
}

/// A model whose default size is 64x64.
fn painter() -> Offer {
    let mut offer = z_image();
    offer.model.defaults.size = size(64, 64);
    offer
}

fn editor() -> Offer {
    let mut offer = painter();
    let vae = AreaRule { pixels: 64 * 64, multiple: 32 };
    offer.model.images = ImageUse::References(ReferenceRule {
        required: true,
        max_images: 2,
        vae,
        fitting: Fitting::Stretch,
        vision: None,
        mask_grid: None,
    });
    offer
}

fn with_defaults(offer: &Offer, defaults: &str, mut fields: Value) -> Result<ValidRequest, Error> {
    fields["prompt"] = "a red kettle".into();
    let fields = RequestFields::from_edit_json(fields.to_string().as_bytes())?;
    offer.validate(Uuid::nil(), fields.with_defaults(&RequestFields::from_defaults(defaults)?))
}

fn validate(offer: &Offer, fields: Value) -> Result<ValidRequest, Error> {
    with_defaults(offer, "{}", fields)
}

fn last_job(offer: &Offer, fields: Value) -> Job {
    let mut request = validate(offer, fields).unwrap();
    let expected = request.inputs.pixel_bytes(request.job().size);
    request.prepare_images().unwrap();
    let (job, _) = request.jobs.pop().unwrap();
    let start = job
        .start
        .iter()
        .map(|start| start.image.pixels().len() + start.mask.as_ref().map_or(0, |mask| mask.pixels().len()));
    let references = job.references.iter().map(|reference| reference.for_vae.pixels().len());
    assert_eq!(start.chain(references).sum::<usize>() as u64, expected, "the budget counts other pixels");
    job
}

#[test]
fn strength_skips_the_steps_that_diffusers_skips() {
    for (mut fields, skipped, run) in [
        (json!({"steps": 8}), 3, 5),
        (json!({"steps": 8, "mask": white(16, 16)}), 0, 8),
        (json!({"strength": 0.6, "denoise": 0.6, "num_steps": 50}), 20, 30),
        (json!({"strength": "0.56", "n": 2}), 21, 29),
        (json!({"strength": 0.001}), 49, 1),
        (json!({"strength": 0.5, "sigmas": [1, 0.7, 0.5, 0.2]}), 2, 2),
    ] {
        fields["image"] = white(16, 16).into();
        let job = last_job(&painter(), fields);
        assert_eq!((job.start.unwrap().skipped_steps, job.steps), (skipped, run));
    }
}

#[test]
fn the_pictures_give_the_size() {
    let of = |offer: Offer, fields| validate(&offer, fields).unwrap().size;
    assert_eq!(of(painter(), json!({"image": white(101, 37), "size": "auto"})), size(101, 37));
    assert_eq!(of(painter(), json!({"image": white(256, 64)})), size(256, 64));
    assert_eq!(of(painter(), json!({"image": white(260, 65)})), size(128, 32));
    assert_eq!(of(painter(), json!({"image": white(101, 37), "height": 48})), size(101, 48));
    assert_eq!(of(Offer { max_pixels: 2000, ..painter() }, json!({"image": white(128, 64)})), size(48, 16));
    assert_eq!(of(editor(), json!({"images": [white(16, 16), white(16, 64)]})), size(32, 128));
    assert_eq!(of(editor(), json!({"image": white(16, 64), "size": "48x48"})), size(48, 48));
}

#[test]
fn the_servers_size_stretches_no_picture_and_its_strength_needs_none() {
    let (defaults, image) = (r#"{"size": "48x48", "width": 32, "strength": 0.5}"#, json!({"image": white(80, 16)}));
    let request = with_defaults(&painter(), defaults, image.clone()).unwrap();
    assert_eq!((request.size, request.job().steps), (size(80, 16), 25));
    let request = with_defaults(&painter(), defaults, json!({})).unwrap();
    assert_eq!((request.size, request.job().steps, request.warnings.len()), (size(32, 48), 50, 0));
    assert_eq!(with_defaults(&editor(), r#"{"size": "48x48"}"#, image).unwrap().size, size(48, 48));

    let launches = |offer: Offer, text| offer.validate_defaults(&RequestFields::from_defaults(text).unwrap()).is_ok();
    assert!(launches(painter(), defaults) && launches(editor(), "{}") && !launches(editor(), defaults));
}

#[test]
fn the_crop_of_a_result_lines_up_with_its_input() {
    let shade = |x: u32, y: u32| (7 * x + 13 * y) as u8;
    let job = last_job(&painter(), json!({"image": url(&png(21, 35, shade)), "mask": white(21, 35)}));
    let StartImage { image, mask, .. } = job.start.unwrap();
    assert_eq!([job.size, image.size(), mask.unwrap().size()], [size(32, 48); 3]);
    let drawn = Image { size: job.size, rgb: image.pixels().to_vec().into() };
    assert_eq!(encode::crop(drawn, size(21, 35)).rgb, grey(21, 35, shade).rgb);
}

#[test]
fn a_thin_mask_is_judged_where_its_marks_end_up() {
    let outcome = |width| {
        let mask = url(&png(width, 16, |x, _| if x == 8 { 255 } else { 0 }));
        validate(&painter(), json!({"image": white(width, 16), "mask": mask})).unwrap().prepare_images()
    };
    assert_eq!(outcome(32), Ok(()));
    assert!(outcome(26).unwrap_err().to_string().contains("too thin"));
}

#[test]
fn every_form_of_json_gives_the_same_references_in_order() {
    let (first, second) = (white(16, 64), white(64, 16));
    let bare = second.split_once(',').unwrap().1;
    for fields in [
        json!({"images": [{"image_url": first}, {"image_url": second, "file_id": null}]}),
        json!({"image": [{"type": "image_url", "image_url": {"url": first, "detail": "low"}}, bare]}),
        json!({"image": first, "extra_body": {}, "url": [format!("{}\n{}\n", &bare[..8], &bare[8..])]}),
    ] {
        let sizes: Vec<_> = last_job(&editor(), fields).references.iter().map(|one| one.for_vae.size()).collect();
        assert_eq!(sizes, [size(32, 128), size(128, 32)]);
    }
}

#[test]
fn an_editing_model_inpaints_its_first_picture_and_looks_at_it_in_the_jobs_size() {
    let mut offer = editor();
    let rule = ReferenceRule { mask_grid: Some(MaskGrid::TokenCentres), ..*offer.model.images.references().unwrap() };
    offer.model.images = ImageUse::References(rule);
    for (asked, drawn) in [("auto", size(32, 128)), ("40x48", size(48, 48))] {
        let fields =
            json!({"images": [white(16, 64), white(64, 16)], "mask": white(16, 64), "size": asked, "strength": 0.5});
        let mut request = validate(&offer, fields).unwrap();
        request.prepare_images().unwrap();
        let Job { start: Some(start), references, steps: 25, .. } = request.job() else { panic!("{request:?}") };
        assert_eq!((start.image.size(), &start.image), (drawn, &references[0].for_vae));
        assert_eq!(references[1].for_vae.size(), size(128, 32));
    }
    let refusal = validate(&offer, json!({"image": white(16, 64), "strength": 0.5})).unwrap_err();
    assert!(refusal.to_string().contains("unless it has a mask"), "{refusal}");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let image = white(32, 16);
    let mut no_encoder = painter();
    no_encoder.model.images = ImageUse::Refused("the VAE has no encoder".into());
    for (offer, fields, field, words) in [
        (painter(), json!({"images": [image, image]}), "image", "at most 1 picture for"),
        (editor(), json!({"images": [image, image, image]}), "image", "at most 2 pictures"),
        (editor(), json!({"images": vec![&image; 17]}), "images", "over 16"),
        (editor(), json!({}), "image", "is required"),
        (editor(), json!({"image": image, "mask_image": image}), "mask_image", "not an option"),
        (editor(), json!({"image": image, "strength": 0.9}), "strength", "pure noise"),
        (editor(), json!({"images": [image, "AAAA"]}), "images", "(picture 2)"),
        (no_encoder, json!({"image": image}), "image", "no encoder"),
        (painter(), json!({"mask": image}), "mask", "needs an `image`"),
        (painter(), json!({"strength": 0.5}), "strength", "no `image`"),
        (painter(), json!({"image": image, "strength": 0}), "strength", "no step"),
        (painter(), json!({"image": image, "denoise": 1}), "denoise", "use `strength`"),
        (painter(), json!({"image": image, "padding_mask_crop": 8}), "padding_mask_crop", "no such"),
        (painter(), json!({"image": image, "mask": white(16, 32)}), "mask", "is 16x32 and the image is 32x16"),
        (painter(), json!({"image": image, "mask": image, "mask_image": image}), "mask_image", "second mask"),
        (painter(), json!({"image": white(8, 8)}), "size", "comes from the image"),
        (painter(), json!({"image": "cat.png"}), "image", "not base64"),
        (painter(), json!({"images": [{"file_id": "file-1"}]}), "images", "stores no files"),
        (painter(), json!({"images": [{"image_url": image, "weight": 2}]}), "images", "`weight`"),
        (painter(), json!({"image": image, "mask": {"detail": "low"}}), "mask", "must be a data URL"),
    ] {
        let error = validate(&offer, fields).unwrap_err();
        assert!(error.field() == Some(field) && error.to_string().contains(words), "{field}, {words}: {error}");
    }
}
