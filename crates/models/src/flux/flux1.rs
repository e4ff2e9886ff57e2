//! FLUX.1 schnell, dev and Krea, after diffusers' `FluxPipeline`, and Kontext, after `FluxKontextPipeline` and
//! `FluxKontextInpaintPipeline`: T5 and CLIP, and the VAE that Z-Image has too.

use omni_backend::Backend;
use omni_core::{Fitting, GuidanceKind, ImageUse, MaskGrid, Size};
use serde::Deserialize;

use super::dit::{Design, Version};
use super::{PATCH, Published, TEXT_TOKENS, references};
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict};
use crate::family::Family;
use crate::sampling::{LatentSpace, Schedule};
use crate::text::{ClipConfig, PromptFormat, T5Config, Template, TokenizerConfig};
use crate::vae::autoencoder_kl::VaeConfig;
use crate::{Error, Result};

const DEV: Published = Published {
    origin: "FLUX.1 dev's, since the transformer has `guidance_embeds`",
    steps: 28,
    guidance: GuidanceKind::TrueCfgScale,
    guidance_scale: 1.0,
    embedded_guidance: Some(3.5),
};
const SCHNELL: Published = Published {
    origin: "FLUX.1 schnell's, since the transformer has no `guidance_embeds`",
    steps: 4,
    embedded_guidance: None,
    ..DEV
};
/// schnell was trained on shorter texts.
const SCHNELL_TEXT_TOKENS: usize = 256;

/// The sizes that Kontext was trained on.
const KONTEXT_SIZES: [Size; 17] = {
    const SIDES: [u32; 17] =
        [672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568];
    let (mut sizes, mut index) = ([Size { width: 0, height: 0 }; SIDES.len()], 0);
    while index < SIDES.len() {
        sizes[index] = Size { width: SIDES[index], height: SIDES[SIDES.len() - 1 - index] };
        index += 1;
    }
    sizes
};

pub(crate) fn configure_flux1<B: Backend>(folder: &Folder, index: &mut ModelIndex) -> Result<Family<B>> {
    let mut family = configure(folder, index, "FLUX.1", |_| ImageUse::Start)?;
    family.spec.schedule = family.spec.schedule.with_samplers_levels();
    Ok(family)
}

pub(crate) fn configure_kontext<B: Backend>(folder: &Folder, index: &mut ModelIndex) -> Result<Family<B>> {
    configure(folder, index, "FLUX.1 Kontext", |latents| {
        references(1, Fitting::Nearest(&KONTEXT_SIZES), MaskGrid::LatentCorners, latents)
    })
}

fn configure<B: Backend>(
    folder: &Folder,
    index: &mut ModelIndex,
    name: &'static str,
    images: fn(LatentSpace) -> ImageUse,
) -> Result<Family<B>> {
    let (clip, t5) = (ClipConfig::read(folder, index)?, T5Config::read(folder, index)?);
    index.class("transformer", &["FluxTransformer2DModel"])?;
    let dit = folder.config::<DitConfig>(Component::TRANSFORMER)?;
    let (vae, schedule) = (VaeConfig::read(folder, index)?, Schedule::read(folder, index)?);
    // These are for IP-Adapters, and newer versions of diffusers save them as absent.
    ["image_encoder", "feature_extractor"].into_iter().try_for_each(|component| index.absent(component))?;
    let latents =
        LatentSpace { channels: vae.latent_channels, patch: PATCH, upscale: vae.upscale(), noise_is_packed: false };
    let wanted = [dit.joint_attention_dim, dit.pooled_projection_dim, dit.in_channels];
    if wanted != [t5.d_model, clip.hidden_size, latents.token_width()] {
        let problem = "the transformer's `joint_attention_dim`, `pooled_projection_dim` and `in_channels` must equal T5's \
                       `d_model`, CLIP's `hidden_size` and 4 times the VAE's `latent_channels`; use the parts of one checkpoint";
        return Err(Error::file(&folder.path, problem));
    }

    let (published, text_tokens) =
        if dit.guidance_embeds { (DEV, TEXT_TOKENS) } else { (SCHNELL, SCHNELL_TEXT_TOKENS) };
    let plain = PromptFormat::new(TokenizerConfig::of_t5(folder, index)?, Template::Fixed(str::to_owned), text_tokens);
    let prompts = PromptFormat { is_padded: true, pooler: Some(clip.read_format(folder, index)?), ..plain };
    Ok(Family {
        spec: published.spec(name, prompts, latents, schedule, images(latents)),
        conditioner: t5.into_part(),
        pooler: Some(clip.into_part()),
        denoiser: dit.design().into_part(),
        vae: vae.into_part(),
    })
}

/// `transformer/config.json`.
#[derive(Deserialize)]
#[serde(default)]
struct DitConfig {
    in_channels: usize,
    out_channels: Option<usize>,
    num_layers: usize,
    num_single_layers: usize,
    attention_head_dim: usize,
    num_attention_heads: usize,
    joint_attention_dim: usize,
    pooled_projection_dim: usize,
    guidance_embeds: bool,
    axes_dims_rope: [u16; 3],
}

/// What diffusers assumes for a key that is absent.
impl Default for DitConfig {
    fn default() -> Self {
        Self {
            in_channels: 64,
            out_channels: None,
            num_layers: 19,
            num_single_layers: 38,
            attention_head_dim: 128,
            num_attention_heads: 24,
            joint_attention_dim: 4096,
            pooled_projection_dim: 768,
            guidance_embeds: false,
            axes_dims_rope: [16, 56, 56],
        }
    }
}

impl DitConfig {
    fn design(&self) -> Design {
        Design {
            version: Version::One { pooled_width: self.pooled_projection_dim },
            heads: self.num_attention_heads,
            head_size: self.attention_head_dim,
            mlp_ratio: 4.0,
            dual_blocks: self.num_layers,
            single_blocks: self.num_single_layers,
            patch_width: self.in_channels,
            text_width: self.joint_attention_dim,
            embeds_guidance: self.guidance_embeds,
            eps: 1e-6,
            axes: self.axes_dims_rope.into(),
            theta: 10_000.0,
            reference_step: 1,
        }
    }
}

impl Config for DitConfig {
    /// The pipeline cuts the patches, and not the DiT.
    const FIXED: &[(&str, &str)] = &[("_class_name", r#""FluxTransformer2DModel""#), ("patch_size", "1")];

    fn check(&self) -> Verdict {
        if self.out_channels.is_some_and(|out| out < self.in_channels) {
            let problem =
                "`in_channels` exceeds `out_channels`, as in FLUX.1 Fill, Canny and Depth, which Omni does not serve";
            return Err(format!("{problem}; use FLUX.1 schnell, dev, Krea or Kontext"));
        }
        self.design().check(self.out_channels)
    }
}
