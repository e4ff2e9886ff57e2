//! The keys of a checkpoint's JSON files.
//!
//! A key is honoured if it is a field of its file's [`Config`], known to change nothing if it is in [`Config::INERT`],
//! or refused unless it has the value in [`Config::FIXED`]. diffusers and transformers ignore any other key, and so does
//! Omni, with a warning.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// The outcome of checking a config. An error names the key at fault, and the remedy.
pub(crate) type Verdict = Result<(), String>;

/// The contents of a JSON file.
pub(crate) trait Config: DeserializeOwned {
    /// The keys that cannot change the picture, separated by spaces. Nor can those that start with `_`.
    const INERT: &str = "";
    /// The keys of which only one value is implemented, each with that value as JSON. They may be absent.
    const FIXED: &[(&str, &str)] = &[];

    /// Refuses values that would give a wrong picture or make no sense.
    fn check(&self) -> Verdict {
        Ok(())
    }
}

/// One condition of [`Config::check`].
pub(crate) fn require(holds: bool, rule: &str) -> Verdict {
    if holds {
        return Ok(());
    }
    Err(format!("{rule} for Omni to run this checkpoint; correct it if that is a mistake, or else use diffusers"))
}

/// The checked config in `json`, and the keys that it does not account for.
pub(super) fn interpret<C: Config>(mut json: Value) -> Result<(C, Vec<String>), String> {
    let keys = json.as_object_mut().ok_or("this is not a JSON object; use the config that came with the model")?;
    // diffusers gives the keys in this list their defaults, whatever values the file has.
    if let Some(Value::Array(defaulted)) = keys.remove("_use_default_values") {
        keys.retain(|key, _| !defaulted.iter().any(|name| name == key));
    }
    if let Some(settings) = keys.remove("quantization_config").filter(|value| !value.is_null()) {
        let names = ["quant_method", "quant_algo"]
            .into_iter()
            .chain((settings["load_in_4bit"] == true).then_some("bnb_4bit_quant_type"));
        let names: Vec<_> = names.filter_map(|key| settings[key].as_str()).collect();
        let method = if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
        return Err(format!(
            "`quantization_config` says that these weights are quantised{method}, and Omni does not read such folders; use \
             the unquantised checkpoint, with `--quantization fp8` or `int8` or with a single FP8, INT8 or GGUF file if \
             it is too large"
        ));
    }
    for (key, supported) in C::FIXED {
        if let Some(value) = keys.remove(*key) {
            require(means(&value, supported), &format!("`{key}` is {value}, and must be {supported}"))?;
        }
    }

    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| {
        if let serde_ignored::Path::Map { key, .. } = path
            && !key.starts_with('_')
            && !C::INERT.split_whitespace().any(|inert| inert == key)
        {
            unknown.push(key);
        }
    };
    let config: C = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(json, &mut note)).map_err(
        |error| match error.path().iter().next() {
            Some(_) => format!("`{}` cannot be used ({}); correct it", error.path(), error.inner()),
            None => format!("{}; add it", error.inner()),
        },
    )?;
    config.check()?;
    Ok((config, unknown))
}

/// Whether Python takes `value` for the JSON `expected`.
fn means(value: &Value, expected: &str) -> bool {
    match value {
        Value::Null if expected == "false" => true,
        Value::Number(number) => number.as_f64() == expected.parse().ok(),
        _ => serde_json::from_str::<Value>(expected).is_ok_and(|expected| *value == expected),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, Deserialize)]
    #[serde(default)]
    struct Sample {
        width: u32,
    }

    impl Config for Sample {
        const INERT: &str = "dropout version";
        const FIXED: &[(&str, &str)] = &[("steps", "1000"), ("invert", "false"), ("causal", "true")];
    }

    #[test]
    fn only_a_key_that_nothing_accounts_for_is_reported() {
        let keys = json!({"width": 3, "dropout": 0.1, "steps": 1000.0, "invert": null, "_name": "", "drop": 1});
        let (sample, unknown) = interpret::<Sample>(keys).unwrap();
        assert_eq!((sample.width, unknown), (3, vec!["drop".to_owned()]));
    }

    #[test]
    fn a_refusal_names_its_key_and_asks_for_no_download() {
        let values =
            json!({"steps": 999, "invert": true, "causal": null, "width": "wide", "quantization_config": {"bits": 4}});
        for (key, value) in values.as_object().unwrap() {
            let message = interpret::<Sample>(json!({key: value})).unwrap_err();
            assert!(message.starts_with(&format!("`{key}`")) && !message.contains("download"), "{message}");
        }
    }

    #[test]
    fn a_key_that_diffusers_gives_its_default_has_it() {
        let keys = json!({"width": 3, "invert": true, "_use_default_values": ["width", "invert"]});
        assert_eq!(interpret::<Sample>(keys).unwrap().0.width, 0);
    }
}
