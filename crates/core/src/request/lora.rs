//! The `lora` field: the adapters that a request names, each with its scale.

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::PartialSchema;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{ArrayBuilder, OneOfBuilder, RefOr, Schema, Type};

use super::values::{FieldValue, Number, Text, of_type, wrong_kind};

/// The most adapters that one request may name.
pub const MAX_LORAS: usize = 8;

/// The strength of an adapter. 1 is as it was trained, and a negative one pushes the other way.
pub type LoraScale = Number<-100, 100>;

type Name = Text<1024>;

/// The spellings of each key of an object, ours first. The others are vLLM-Omni's and stable-diffusion.cpp's.
const NAME_KEYS: &[&str] = &["name", "lora_name", "adapter"];
const PATH_KEYS: &[&str] = &["path", "local_path", "lora_path", "lora_local_path"];
const SCALE_KEYS: &[&str] = &["scale", "lora_scale", "multiplier", "strength"];
/// vLLM-Omni's keys for its own cache, which say nothing about the picture.
const CACHE_KEYS: &[&str] = &["int_id", "lora_int_id"];

/// One adapter of a request. As a string, it is `NAME` or `NAME:SCALE`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Lora {
    /// The request's `path` if it has one, since its `name` is then only a label.
    pub name: String,
    /// See [`LoraScale`].
    pub scale: f64,
}

impl FieldValue for Lora {
    fn read(value: &Value) -> Result<Self, String> {
        let (name, scale) = match value {
            Value::String(text) => match text.rsplit_once(':').filter(|(_, scale)| scale.parse::<f64>().is_ok()) {
                Some((name, scale)) => {
                    (Some(read_part("name", &name.into())?), Some(read_part("scale", &scale.into())?))
                }
                None => (Some(read_part("name", value)?), None),
            },
            Value::Object(object) => {
                check_keys(object)?;
                let (name, path) = (member(object, NAME_KEYS)?, member(object, PATH_KEYS)?);
                (path.or(name), member(object, SCALE_KEYS)?)
            }
            _ => {
                return Err(wrong_kind(r#"an object such as {"name": "style", "scale": 1} or a list of those"#, value));
            }
        };
        let name: Option<Name> = name;
        let Text(name) = name.filter(|Text(name)| !name.is_empty()).ok_or("must give each adapter's `name`")?;
        Ok(Self { name, scale: scale.map_or(1.0, |scale: LoraScale| scale.0) })
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        of_type(SchemaType::from_iter([Type::Object, Type::String]))
            .property("name", Name::schema())
            .property("path", Name::schema())
            .property("scale", LoraScale::schema())
    }
}

/// All the adapters of a request. One may stand for a list of one, and a string may hold the JSON, as a form sends it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Loras(pub Vec<Lora>);

impl FieldValue for Loras {
    fn read(value: &Value) -> Result<Self, String> {
        let structure = value.as_str().and_then(|text| serde_json::from_str(text).ok());
        let structure = structure.filter(|inner: &Value| inner.is_object() || inner.is_array());
        match structure.as_ref().unwrap_or(value) {
            Value::Array(items) if items.len() > MAX_LORAS => {
                Err(format!("must name at most {MAX_LORAS} adapters, not {}", items.len()))
            }
            Value::Array(items) => items.iter().map(Lora::read).collect::<Result<_, _>>().map(Self),
            Value::Bool(false) => Ok(Self(Vec::new())),
            Value::Object(object) if object.is_empty() => Ok(Self(Vec::new())),
            one => Ok(Self(vec![Lora::read(one)?])),
        }
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        OneOfBuilder::new()
            .item(Lora::schema())
            .item(ArrayBuilder::new().items(Lora::schema()).max_items(Some(MAX_LORAS)))
    }
}

/// Refuses an unknown key, since it may be another program's way to change the adapter's effect.
fn check_keys(object: &Map<String, Value>) -> Result<(), String> {
    let is_known = |key: &str| [NAME_KEYS, PATH_KEYS, SCALE_KEYS, CACHE_KEYS].iter().any(|keys| keys.contains(&key));
    match object.iter().find(|(key, value)| !value.is_null() && !is_known(key)) {
        Some((key, _)) => Err(format!("has the key `{key:.40}`, which is not supported; give only `name` and `scale`")),
        None => Ok(()),
    }
}

/// The value under any of `keys`. Null and `""` mean that a key was omitted.
fn member<T: FieldValue + PartialEq>(object: &Map<String, Value>, keys: &[&str]) -> Result<Option<T>, String> {
    let mut found: Option<(&str, T)> = None;
    for &key in keys {
        let Some(value) = object.get(key).filter(|value| !value.is_null() && *value != "") else { continue };
        let value = read_part(key, value)?;
        if let Some((other, _)) = found.as_ref().filter(|(_, earlier)| *earlier != value) {
            return Err(format!("has a `{key}` that disagrees with its `{other}`; give only one"));
        }
        found = Some((key, value));
    }
    Ok(found.map(|(_, value)| value))
}

fn read_part<T: FieldValue>(key: &str, value: &Value) -> Result<T, String> {
    T::read(value).map_err(|problem| format!("has a `{key}` that {problem}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_gives_a_name_and_a_scale() {
        let expected = Loras(vec![Lora { name: "a:b".into(), scale: -0.5 }]);
        for value in [
            json!({"name": "a:b", "scale": -0.5, "path": null}),
            json!([{"lora_name": "a:b", "lora_scale": "-0.5", "int_id": 7}]),
            json!({"name": "only a label", "local_path": "a:b", "path": "a:b", "multiplier": -0.5}),
            json!(r#"{"adapter": "a:b", "scale": -0.5}"#),
            json!("a:b:-0.5"),
            json!(expected),
        ] {
            assert_eq!(Loras::read(&value).as_ref(), Ok(&expected), "{value}");
        }
        assert_eq!(Lora::read(&json!("a:b")), Ok(Lora { name: "a:b".into(), scale: 1.0 }));
    }

    #[test]
    fn a_mistake_is_named() {
        for (value, named) in [
            (json!({"scale": 1}), "`name`"),
            (json!({"name": 7}), "`name` that must be a string"),
            (json!({"name": "a", "scale": 101}), "`scale` that must be from -100 to 100"),
            (json!("a:NaN"), "`scale` that must be from"),
            (json!({"name": "a", "scale": 1, "strength": 2}), "disagrees"),
            (json!({"name": "a", "alpha": 8}), "`alpha`"),
            (json!([["a"]]), "not an array"),
            (json!(vec!["a"; MAX_LORAS + 1]), "at most 8"),
        ] {
            let problem = Loras::read(&value).unwrap_err();
            assert!(problem.contains(named), "{value}: {problem}");
        }
    }
}
