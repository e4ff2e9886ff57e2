//! A chat body, respelt as a request for images. Errors name fields as the client spelt them.

use serde::Deserialize;
use serde_json::Value;

use crate::error::excerpt;
use crate::http::body::{self, Object};
use crate::request::integer;
use crate::{Error, ImageRequest};

/// The chat route's own names, each with the images route's. Either will do.
const ALIASES: [(&str, &str); 3] =
    [("num_outputs_per_prompt", "n"), ("cfg_scale", "true_cfg_scale"), ("extra_args", "extra_params")];

pub struct Chat {
    pub request: ImageRequest,
    pub stream: bool,
    pub spellings: Spellings,
}

/// The aliases that a client used.
pub struct Spellings(Vec<(&'static str, &'static str)>);

/// The fields that the images route lacks.
#[derive(Deserialize)]
struct Fields {
    messages: Option<Vec<Message>>,
    #[serde(default, deserialize_with = "integer::read")]
    width: Option<i128>,
    #[serde(default, deserialize_with = "integer::read")]
    height: Option<i128>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `role` and `content`")]
struct Message {
    role: Option<String>,
    #[serde(default)]
    content: Value,
}

impl Chat {
    pub fn parse(body: Object) -> Result<Self, Error> {
        let mut body = merge_extra_body(body)?;
        let mut spellings = Spellings(vec![("messages", "prompt")]);
        for (alias, name) in ALIASES {
            let Some(value) = body.remove(alias) else { continue };
            if body.insert(name.into(), value.clone()).is_some_and(|other| other != value) {
                return Err(Error::invalid(alias, format!("is another name for `{name}`; give only one of them")));
            }
            spellings.0.push((alias, name));
        }
        body.retain(|name, _| name != "prompt" && name != "partial_images");

        let Fields { messages, width, height, stream } = body::fields(&body)?;
        let request = body::fields(&body).map_err(|error| spellings.restore(error))?;
        let request = ImageRequest { prompt: Some(prompt(&messages.unwrap_or_default())?), width, height, ..request };
        Ok(Self { request, stream: stream.unwrap_or(false), spellings })
    }
}

impl Spellings {
    pub fn restore(&self, error: Error) -> Error {
        let Error::Invalid { field, problem } = error else { return error };
        let spelt = self.0.iter().find_map(|(alias, name)| {
            let rest = field.strip_prefix(name).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some(format!("{alias}{rest}"))
        });
        Error::Invalid { field: spelt.unwrap_or(field), problem }
    }
}

/// OpenAI's clients put their `extra_body` at the top level, while hand-written ones send it as it is. Nulls go.
fn merge_extra_body(mut body: Object) -> Result<Object, Error> {
    body.retain(|_, value| !value.is_null());
    let extra = match body.remove("extra_body") {
        None => Object::new(),
        Some(Value::Object(extra)) => extra,
        Some(_) => return Err(Error::invalid("extra_body", "must be an object")),
    };
    for (name, value) in extra.into_iter().filter(|(_, value)| !value.is_null()) {
        if body.insert(name.clone(), value).is_some() {
            return Err(Error::invalid(excerpt(&name), "is both at the top level and in `extra_body`; give it once"));
        }
    }
    Ok(body)
}

/// The text of the user's messages, joined by spaces.
fn prompt(messages: &[Message]) -> Result<String, Error> {
    let mut texts = Vec::new();
    for (index, message) in messages.iter().enumerate().filter(|(_, message)| message.role.as_deref() == Some("user")) {
        let parts = message.content.as_array().map_or(std::slice::from_ref(&message.content), Vec::as_slice);
        for part in parts.iter().filter(|part| !part.is_null()) {
            let refusal =
                || Error::invalid(format!("messages[{index}].content"), "must be text; images cannot be edited");
            texts.push(part.as_str().or_else(|| part["text"].as_str()).ok_or_else(refusal)?);
        }
    }
    match texts.join(" ").trim() {
        "" => Err(Error::invalid("messages", "must have a `user` message that is not blank")),
        prompt => Ok(prompt.into()),
    }
}
