//! Collects a request's fields, from any transport and under any spelling.
//!
//! Every field ends in one of three ways: it is a field of [`ImageRequest`] and is kept, or it is
//! [unsupported](super::unsupported) and is refused, or it is ignored with a warning.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::LazyLock;

use omni_core::request::ImageRequest;
use omni_input::{ImageFile, MaskKind};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::inputs::Files;
use super::json;
use super::unsupported::{self, Unsupported};
use super::warnings::Warnings;
use crate::error::excerpt;
use crate::{Error, ValidRequest};

/// Objects whose members count as the request's own fields. OpenAI's SDKs flatten the first, but people also send it as
/// it is. The others are vLLM-Omni's and SGLang's places for a model's own arguments.
pub const CONTAINERS: [&str; 4] = ["extra_body", "extra_params", "extra_args", "diffusers_kwargs"];
/// Each level of containers reads its text again, so their depth bounds the time that a body takes.
const MAX_CONTAINER_DEPTH: usize = 3;
/// The longest array or object that is built as the value of a field.
const MAX_STRUCTURE_BYTES: usize = 16 << 10;

const CHANGES_NOTHING: &str = "its value changes nothing here";

/// Each field's name, under the [`lookup_key`] of each of its spellings.
static NAMES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let own = ImageRequest::default().to_json().into_iter().map(|(name, _)| (name.clone(), name));
    own.chain(ImageRequest::aliases()).map(|(spelling, name)| (lookup_key(&spelling), name)).collect()
});

static CONTAINER_KEYS: LazyLock<[String; 4]> = LazyLock::new(|| CONTAINERS.map(lookup_key));

/// Reads the fields that only one route has, and says whether this was one of them.
pub(crate) type RouteFields<'a> = dyn FnMut(&mut RequestFields, &str, &RawValue) -> Result<bool, Error> + 'a;

/// The fields of a request. Each has been checked alone, but not yet against the others or the model.
#[derive(Clone, Debug, Default)]
pub struct RequestFields {
    /// Under their names in [`ImageRequest`], and in the form that it serializes to, so that equal values are equal.
    values: Map<String, Value>,
    /// How the client spelt each field that it gave. A field that the server supplied has no entry.
    spellings: HashMap<String, String>,
    /// The fields that came from the server's defaults.
    defaulted: HashSet<String>,
    /// By [`lookup_key`].
    restatements: BTreeMap<String, Restatement>,
    warnings: Warnings,
    pub(crate) files: Files,
}

/// A setting under another program's name. It is refused unless it agrees with the rest of the request.
#[derive(Clone, Debug)]
struct Restatement {
    field: &'static Unsupported,
    spelling: String,
    text: String,
}

impl RequestFields {
    /// Reads a JSON object.
    pub(crate) fn from_json(text: &[u8]) -> Result<Self, Error> {
        Self::from_json_with(text, &mut |_, _, _| Ok(false))
    }

    /// Reads a JSON object, offering each field to `route` first.
    pub(crate) fn from_json_with(text: &[u8], route: &mut RouteFields<'_>) -> Result<Self, Error> {
        let mut fields = Self::default();
        fields.read_object(json::object(text)?, "", 0, route)?;
        Ok(fields)
    }

    /// Reads `--default-sampling-params`: a JSON object of fields, flat or under vLLM-Omni's stage number `"0"`.
    /// A field that a request would only be warned of is an error here, since no client would see the warning.
    pub fn from_defaults(text: &str) -> Result<Self, Error> {
        let fields = Self::from_json_with(text.as_bytes(), &mut |fields, name, value| {
            let is_stage = name == "0" && json::is_object(value);
            if is_stage {
                fields.read_object(value, "", 1, &mut |_, _, _| Ok(false))?;
            }
            Ok(is_stage)
        })?;
        if let Some(Restatement { field, spelling, .. }) = fields.restatements.values().next() {
            return Err(field.refusal(spelling));
        }
        match fields.warnings.first() {
            Some(warning) => Err(Error::Malformed(format!("{warning}; correct it or remove it"))),
            None => Ok(fields),
        }
    }

    fn read_object(
        &mut self,
        object: &RawValue,
        prefix: &str,
        depth: usize,
        route: &mut RouteFields<'_>,
    ) -> Result<(), Error> {
        json::for_each(object, |name, value| {
            let (key, spelling) = (lookup_key(name), excerpt(&format!("{prefix}{name}")));
            if route(self, name, value)? {
                Ok(())
            } else if !CONTAINER_KEYS.contains(&key) {
                self.read_field(&key, &spelling, value)
            } else if !json::is_object(value) {
                // PHP and Lua write an empty object as `[]`.
                if unsupported::plain_text(value).is_some_and(|text| unsupported::asks_for_nothing(&text)) {
                    return Ok(());
                }
                let given = if json::is_array(value) { ", not an array" } else { "" };
                Err(Error::invalid(spelling, format!("must be an object{given}")))
            } else if depth == MAX_CONTAINER_DEPTH {
                Err(Error::invalid(spelling, "is nested too deeply; move its fields to the top level"))
            } else {
                // The users of an SDK cannot tell `extra_body` from the top level, so messages do not either.
                let prefix = if key == "extrabody" { prefix.into() } else { spelling + "." };
                self.read_object(value, &prefix, depth + 1, route)
            }
        })
    }

    fn read_field(&mut self, key: &str, spelling: &str, value: &RawValue) -> Result<(), Error> {
        if let Some(name) = NAMES.get(key) {
            json::check_length(value.get())?;
            if value.get().len() > MAX_STRUCTURE_BYTES && (json::is_array(value) || json::is_object(value)) {
                let problem = format!("must not be an array or object of more than {MAX_STRUCTURE_BYTES} bytes");
                return Err(Error::invalid(spelling, problem));
            }
            let value = serde_json::from_str(value.get()).map_err(|error| Error::Malformed(error.to_string()))?;
            return self.give(name, spelling, value);
        }
        let Some(field) = unsupported::find(key) else {
            self.ignore(spelling, unsupported::why_ignored(key));
            return Ok(());
        };
        match unsupported::plain_text(value) {
            Some(text) if field.is_harmless(&text) => self.ignore(spelling, CHANGES_NOTHING),
            Some(text)
                if field.agrees.is_some() && self.restatements.get(key).is_none_or(|first| first.text == text) =>
            {
                self.restatements.insert(key.into(), Restatement { field, spelling: spelling.into(), text });
            }
            _ => return Err(field.refusal(spelling)),
        }
        Ok(())
    }

    /// Takes the client's value for the field `name`, which it wrote as `spelling`.
    pub(crate) fn give(&mut self, name: &str, spelling: &str, value: Value) -> Result<(), Error> {
        // A form sends a box that was left blank as `""`, and many clients an unset list as `[]`.
        let is_blank = value == "" || value == json!([]);
        let value = match checked(name, value) {
            Ok(value) => value,
            Err(_) if is_blank => {
                self.ignore(spelling, "it is empty");
                return Ok(());
            }
            Err(problem) => return Err(Error::invalid(spelling, problem)),
        };
        match self.spellings.get(name) {
            None => {
                self.spellings.insert(name.into(), spelling.into());
                self.values.insert(name.into(), value);
                Ok(())
            }
            Some(_) if self.values.get(name) == Some(&value) => Ok(()),
            Some(earlier) if earlier == spelling => {
                Err(Error::invalid(spelling, "is given twice with different values; give it once"))
            }
            Some(earlier) => {
                let (alias, other) = if spelling == name { (earlier.as_str(), name) } else { (spelling, &**earlier) };
                Err(Error::invalid(alias, format!("means the same as `{other}` and disagrees with it; give only one")))
            }
        }
    }

    /// Sets a field on the server's behalf, whatever the client or the defaults say.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        assert!(NAMES.values().any(|known| known == name), "`{name}` is not a field of a request");
        self.spellings.remove(name);
        self.defaulted.remove(name);
        self.values.insert(name.into(), value.into());
    }

    /// Adds a picture to start from, or the next reference.
    pub fn add_image(&mut self, image: ImageFile) {
        self.files.images.push(image);
    }

    /// Says which part of the picture to repaint.
    pub fn set_mask(&mut self, mask: ImageFile, kind: MaskKind) {
        self.files.mask = Some((mask, kind));
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    pub(crate) fn ignore(&mut self, spelling: &str, reason: &str) {
        self.warnings.ignore(spelling, reason);
    }

    /// Fills in the fields that were omitted. A default gives way to any field that decides the same thing.
    pub fn with_defaults(mut self, defaults: &Self) -> Self {
        self.values.retain(|name, value| name != "size" || value != "auto");
        let has_size = self.values.contains_key("size");
        let steps = self.values.get("num_inference_steps").and_then(Value::as_u64);
        let is_stream = self.values.get("stream").is_some_and(|stream| stream == true);
        let cannot_stream = self.values.get("response_format").is_some_and(|format| format != "b64_json");
        for (name, value) in &defaults.values {
            let gives_way = match (name.as_str(), value) {
                ("width" | "height", _) => has_size,
                ("sigmas", Value::Array(levels)) => steps.is_some_and(|steps| steps != levels.len() as u64),
                ("response_format", _) => is_stream,
                ("stream", _) => cannot_stream,
                _ => false,
            };
            if !gives_way && !self.values.contains_key(name) {
                self.values.insert(name.clone(), value.clone());
                self.defaulted.insert(name.clone());
            }
        }
        self
    }

    /// Fills in the fields that were omitted from `shared`, which the same person gave for several requests. Unlike
    /// defaults, they are refused or warned of where they do not suit.
    pub fn with_shared(self, shared: &Self) -> Self {
        let mut fields = self.with_defaults(shared);
        fields.spellings.extend(fields.defaulted.drain().map(|name| (name.clone(), name)));
        fields
    }

    /// The same, without the fields that can name an adapter.
    pub(super) fn without_adapters(mut self) -> Self {
        self.values.retain(|name, _| name != "model" && name != "lora");
        self
    }

    /// Lets a field give way where one of the server's defaults would.
    pub(super) fn mark_as_default(&mut self, name: &str) {
        self.defaulted.insert(name.into());
    }

    pub(super) fn into_parts(self) -> Result<(ImageRequest, Files, Feedback), Error> {
        let Self { values, spellings, defaulted, restatements, warnings, files } = self;
        let request = serde_json::from_value(values.into()).map_err(|error| Error::Malformed(error.to_string()))?;
        Ok((request, files, Feedback { spellings, defaulted, restatements, warnings }))
    }

    /// The fields that have a value, under their own names.
    pub fn values(&self) -> &Map<String, Value> {
        &self.values
    }
}

impl AsMut<Files> for RequestFields {
    fn as_mut(&mut self) -> &mut Files {
        &mut self.files
    }
}

impl From<&ImageRequest> for RequestFields {
    fn from(request: &ImageRequest) -> Self {
        let mut values = request.to_json();
        values.retain(|_, value| !value.is_null());
        let spellings = values.keys().map(|name| (name.clone(), name.clone())).collect();
        Self { values, spellings, ..Self::default() }
    }
}

/// Words errors and warnings about a request's fields, naming each as the client spelt it.
pub(super) struct Feedback {
    spellings: HashMap<String, String>,
    defaulted: HashSet<String>,
    restatements: BTreeMap<String, Restatement>,
    warnings: Warnings,
}

impl Feedback {
    /// Whether a field's value came from the server's defaults.
    pub fn is_default(&self, name: &str) -> bool {
        self.defaulted.contains(name)
    }

    pub fn refuse(&self, name: &str, problem: impl Into<String>) -> Error {
        Error::invalid(self.spellings.get(name).map_or(name, String::as_str), problem)
    }

    /// Warns that a field has no effect, if it was the client that gave it.
    pub fn ignore(&mut self, name: &str, reason: &str) {
        if let Some(spelling) = self.spellings.get(name) {
            self.warnings.ignore(spelling, reason);
        }
    }

    /// Warns that a part of a field's value does not have the effect that it seems to ask for.
    pub fn ignore_part(&mut self, part: &str, reason: &str) {
        self.warnings.ignore(part, reason);
    }

    /// Checks the restatements against a request that is otherwise settled, and adds the warnings to it.
    pub fn finish(mut self, request: ValidRequest) -> Result<ValidRequest, Error> {
        for Restatement { field, spelling, text } in self.restatements.values() {
            if !field.agrees.is_some_and(|agrees| agrees(text, &request)) {
                return Err(field.disagreement(spelling));
            }
            self.warnings.ignore(spelling, CHANGES_NOTHING);
        }
        Ok(ValidRequest { warnings: self.warnings.into_list(), ..request })
    }
}

/// Whether a field is one of the [`CONTAINERS`].
pub(crate) fn is_container(name: &str) -> bool {
    CONTAINER_KEYS.contains(&lookup_key(name))
}

/// A name without its letter case and separators, so that `negativePrompt` finds `negative_prompt`. A leading `_` stays,
/// since that is how people comment out a field of JSON.
pub(crate) fn lookup_key(name: &str) -> String {
    let kept = name.char_indices().filter(|&(index, letter)| (index, letter) == (0, '_') || !"_- ".contains(letter));
    kept.map(|(_, letter)| letter.to_ascii_lowercase()).collect()
}

/// Reads one field as [`ImageRequest`] does, and returns it in the form that that serializes to.
fn checked(name: &str, value: Value) -> Result<Value, String> {
    let request: ImageRequest = serde_json::from_value(json!({name: value})).map_err(|error| error.to_string())?;
    request.to_json().remove(name).ok_or_else(|| "is not a field of a request".into())
}
