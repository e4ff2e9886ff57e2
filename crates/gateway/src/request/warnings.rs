//! What a reply says about the fields that had no effect on it.

use std::fmt;

/// More warnings than this are only counted, so that a reply stays small whatever the request held.
const MAX_LISTED: usize = 100;

/// A sentence about a request that is served all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    field: Option<String>,
    sentence: String,
}

impl Warning {
    /// The field that is ignored, as the client spelt it. A key inside a field follows a dot.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }
}

impl From<String> for Warning {
    fn from(sentence: String) -> Self {
        Self { field: None, sentence }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sentence)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Warnings {
    listed: Vec<Warning>,
    unlisted: usize,
}

impl Warnings {
    pub fn ignore(&mut self, field: &str, reason: &str) {
        if self.listed.len() < MAX_LISTED {
            self.listed
                .push(Warning { field: Some(field.into()), sentence: format!("`{field}` is ignored: {reason}") });
        } else {
            self.unlisted += 1;
        }
    }

    pub fn first(&self) -> Option<&Warning> {
        self.listed.first()
    }

    pub fn into_list(mut self) -> Vec<Warning> {
        self.listed.extend((self.unlisted > 0).then(|| format!("{} more fields are ignored", self.unlisted).into()));
        self.listed
    }
}
