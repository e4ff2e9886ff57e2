//! The variables that `huggingface_hub` reads, with the same defaults and precedence.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

pub struct Environment {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// The longest silence while asking about files.
    pub metadata_timeout: Duration,
    /// The longest silence while receiving one.
    pub download_timeout: Duration,
}

impl Environment {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        let path = |name| set(name).map(expand_home);
        let seconds = |name| Duration::from_secs(set(name).and_then(|value| value.parse().ok()).unwrap_or(10));

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| expand_home("~/.cache".into()));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = set("HF_TOKEN").or_else(|| set("HUGGING_FACE_HUB_TOKEN")).or_else(token_file);
        Self {
            endpoint: set("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            offline: set("HF_HUB_OFFLINE").is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn expand_home(path: String) -> PathBuf {
    match path.strip_prefix("~/") {
        Some(rest) => env::home_dir().unwrap_or_else(env::temp_dir).join(rest),
        None => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Environment {
        Environment::read(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
        let caches = [0, 1, 2].map(|unset| read(&variables[unset..]).cache);
        assert_eq!(caches, ["/a", "/b/hub", "/c/huggingface/hub"].map(PathBuf::from));
    }

    #[test]
    fn the_token_variable_beats_the_token_file_unless_empty() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "saved\r\n").unwrap();
        let token = |given| read(&[("HF_HOME", home.path().to_str().unwrap()), ("HF_TOKEN", given)]).token.unwrap();
        assert_eq!([token("given"), token("")], ["given", "saved"]);
    }
}
