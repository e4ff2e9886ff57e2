//! The settings that lie beneath the flags: a configuration file, and over it the `OMNI_*` variables.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Command;
use figment::Figment;
use figment::providers::{Env, Format, Toml, Yaml};
use serde_json::Value;

use super::CONFIGURABLE;

/// How alike two names must be, by Jaro and Winkler, for a variable to be taken as a misspelt setting.
const LIKELY_TYPO: f64 = 0.92;

pub struct Setting {
    /// The flag that it stands for, without the leading dashes.
    flag: String,
    value: String,
    /// Where the user wrote it, for messages.
    origin: String,
}

impl Setting {
    /// A variable, named without its prefix.
    pub fn variable(name: &str, value: &str) -> Self {
        let origin = format!("OMNI_{}", name.to_uppercase());
        Self { flag: name.to_lowercase().replace('_', "-"), value: value.into(), origin }
    }

    /// Templates write what they were not given as nothing. Taking a key so would silently leave the API open.
    fn is_unset(&self) -> bool {
        self.value.is_empty() && self.flag != "api-key"
    }
}

pub fn environment() -> Vec<Setting> {
    // vLLM's variable counts too: ignoring it would leave open a server that its owner believes to be locked.
    let peers = Env::prefixed("VLLM_").only(&["api_key"]);
    let peers = peers
        .iter()
        .map(|(name, value)| Setting { origin: "VLLM_API_KEY".into(), ..Setting::variable(name.as_str(), &value) });
    let ours = Env::prefixed("OMNI_");
    let ours = ours.iter().map(|(name, value)| Setting::variable(name.as_str(), &value));
    // For a Service named `omni`, Kubernetes sets OMNI_PORT=tcp://... in every pod.
    peers.chain(ours).filter(|setting| !setting.is_unset() && !setting.value.starts_with("tcp://")).collect()
}

/// The settings for `command` as flags, weakest first. One that belongs to another command is passed over.
pub fn flags(
    grammar: &Command,
    command: &str,
    file: Option<&Path>,
    variables: Vec<Setting>,
    notices: &mut Vec<String>,
) -> Result<Vec<String>> {
    let known: Vec<_> = CONFIGURABLE.iter().flat_map(|command| flag_names(grammar, command)).collect();
    let named_file = variables.iter().find(|setting| setting.flag == "config").map(|path| PathBuf::from(&path.value));
    let from_file = file.or(named_file.as_deref()).map(read).transpose()?.unwrap_or_default();

    let unknown = |setting: &&Setting| !known.contains(&setting.flag.as_str());
    if let Some(Setting { flag, origin, .. }) = from_file.iter().find(unknown) {
        bail!("{origin} is not a setting; the nearest is `{}`", nearest(flag, &known).0.replace('-', "_"));
    }
    // Other programs use the prefix too, so an unknown variable cannot be an error.
    for Setting { flag, origin, .. } in variables.iter().filter(unknown) {
        if let (near, LIKELY_TYPO..) = nearest(flag, &known) {
            let near = near.to_uppercase().replace('-', "_");
            notices.push(format!("{origin} is ignored; the nearest setting is OMNI_{near}"));
        }
    }

    let applicable = flag_names(grammar, command);
    let lenient = grammar.clone().mut_subcommand(command, |command| command.mut_args(|arg| arg.required(false)));
    let settings = from_file.into_iter().chain(variables).filter(|setting| applicable.contains(&setting.flag.as_str()));
    let flags = settings.map(|Setting { flag, value, origin }| {
        let flag = format!("--{flag}={value}");
        super::matches(&lenient, &[command.into(), (&flag).into()]).context(origin)?;
        Ok(flag)
    });
    flags.collect()
}

fn read(path: &Path) -> Result<Vec<Setting>> {
    let file = path.display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read the configuration file {file}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let figment = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
        Some(extension) if extension == "toml" => Figment::from(Toml::string(text)),
        Some(extension) if extension == "yaml" || extension == "yml" => Figment::from(Yaml::string(text)),
        _ => bail!("the configuration file {file} must be named *.toml, *.yaml or *.yml"),
    };
    let entries: BTreeMap<String, Value> = match figment.extract() {
        Ok(entries) => entries,
        Err(error) => bail!("cannot parse the configuration file {file}: {}", error.kind),
    };
    let settings = entries.into_iter().filter_map(|(key, value)| {
        let origin = format!("`{key}` in {file}");
        let setting = Setting { flag: key.replace('_', "-"), value: as_flag_value(&value), origin };
        // A file can tell an empty text from none.
        (value.is_string() || !setting.is_unset()).then_some(setting)
    });
    Ok(settings.collect())
}

fn as_flag_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_flag_value).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn flag_names<'a>(grammar: &'a Command, command: &str) -> Vec<&'a str> {
    let args = grammar.find_subcommand(command).into_iter().flat_map(Command::get_arguments);
    args.flat_map(|arg| arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default())).collect()
}

pub fn nearest<'a>(flag: &str, known: &[&'a str]) -> (&'a str, f64) {
    let scored = known.iter().map(|name| (*name, strsim::jaro_winkler(flag, name)));
    scored.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
}
