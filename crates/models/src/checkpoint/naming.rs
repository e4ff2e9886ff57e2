//! Recognises tensors that other programs have named, so that an error can say where a file came from.

use super::Component;

/// A way of storing a network that is not its library's own.
struct Naming {
    /// One of these is in the name of some tensor, once a dot is put before it.
    marks: &'static [&'static str],
    what: &'static str,
    /// `None` if the weights can be given with their component's flag.
    remedy: Option<&'static str>,
}

const ADAPTER: Naming = Naming {
    marks: &[".base_layer.", ".lora_A", ".lora_down", ".lora.down", ".lokr_w", ".hada_w"],
    what: "have an adapter that is not merged",
    remedy: Some(
        "merge it (`fuse_lora` and `unload_lora_weights` in diffusers, or `merge_and_unload` in PEFT) before \
         `save_pretrained`",
    ),
};

const SCALED: Naming = Naming {
    marks: &[".scale_weight", ".weight_scale", ".comfy_quant", ".quant_state"],
    what: "are quantised, with scales beside them",
    remedy: None,
};

const SINGLE_FILE: Naming = Naming {
    marks: &[".diffusion_model.", ".attention.qkv.", ".decoder.mid.", ".decoder.middle."],
    what: "have the names of ComfyUI's single files, not diffusers' names",
    remedy: None,
};

impl Naming {
    fn marks(&self, name: &str) -> bool {
        self.marks.iter().any(|mark| name.contains(mark) || name.starts_with(&mark[1..]))
    }
}

/// Whether a tensor is an adapter's.
pub(super) fn is_adapters(name: &str) -> bool {
    ADAPTER.marks(name)
}

/// Says why a component's `names` lack the tensor `wanted`, if they follow a known naming.
pub(super) fn explain_missing<'a>(
    wanted: &str,
    names: impl Iterator<Item = &'a str> + Clone,
    component: Component,
) -> Option<String> {
    explain(&[ADAPTER, SCALED, SINGLE_FILE], names.clone(), component).or_else(|| explain_wrapper(wanted, names))
}

/// Says so if `wanted` is there under a prefix. Wrappers such as `torch.compile` put their own names before a model's.
pub(super) fn explain_wrapper<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let prefix = names.filter_map(|name| name.strip_suffix(wanted)).find(|prefix| prefix.ends_with('.'))?;
    Some(format!("these weights have `{prefix}` before their names; save the model again without its wrapper"))
}

/// Says what is ignored, if some of a component's `names` are meant to modify the others.
pub(super) fn explain_ignored<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    component: Component,
) -> Option<String> {
    explain(&[ADAPTER, SCALED], names, component)
}

fn explain<'a>(
    namings: &[Naming],
    names: impl Iterator<Item = &'a str> + Clone,
    component: Component,
) -> Option<String> {
    namings.iter().find_map(|naming| {
        let name = names.clone().find(|name| naming.marks(name))?;
        let remedy = naming.remedy.map_or_else(|| component.give_with_flag("FILE"), Into::into);
        Some(format!("these weights {} (`{name}`); {remedy}", naming.what))
    })
}
