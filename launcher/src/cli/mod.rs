//! From the command line, the environment and a file to one [`Command`].
//!
//! Settings from the file and the environment become flags, placed before the user's own, and the last of a flag
//! wins. Every setting thus has one definition and one parser, wherever it comes from.

mod args;
mod layers;
mod peer;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{ArgMatches, CommandFactory, FromArgMatches};

pub use self::args::{Command, DeviceChoice, Doctor, Engine, Generate, Probe, Serve};

/// The commands that take settings from the environment and a file.
const CONFIGURABLE: [&str; 2] = ["serve", "generate"];

/// Reads this process's settings. For `--help` and `--version`, prints and exits.
pub fn parse() -> Result<Command> {
    parse_from(std::env::args_os().skip(1).collect(), layers::environment())
}

fn parse_from(words: Vec<OsString>, environment: Vec<layers::Setting>) -> Result<Command> {
    let grammar = grammar();
    let mut words = normalize(words, &grammar);
    let mut matches = matches(&grammar, &words)?;
    if let Some((name, given)) = matches.subcommand().filter(|(name, _)| CONFIGURABLE.contains(name)) {
        let config = given.get_one::<PathBuf>("config").map(PathBuf::as_path);
        let flags = layers::flags(&grammar, name, config, environment)?;
        words.splice(1..1, flags.into_iter().map(OsString::from));
        matches = self::matches(&grammar, &words)?;
        matches.subcommand().map(|(_, given)| peer::review(given)).transpose()?;
    }
    let mut command = Command::from_arg_matches(&matches)?;
    if let Command::Serve(serve) = &mut command
        && let Some(model) = serve.positional_model.take()
    {
        serve.engine.model = model;
    }
    Ok(command)
}

fn grammar() -> clap::Command {
    let ours = Command::command().no_binary_name(true).bin_name("omni-launch");
    CONFIGURABLE.iter().fold(ours, |grammar, name| grammar.mut_subcommand(name, |command| command.args(peer::args())))
}

/// Supplies the default command, and respells flags as the grammar has them.
fn normalize(mut words: Vec<OsString>, grammar: &clap::Command) -> Vec<OsString> {
    for word in words.iter_mut().take_while(|word| *word != "--") {
        let Some(text) = word.to_str() else { continue };
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        if flag.starts_with("--") {
            *word = (flag.replace('_', "-") + value).into();
        } else if peer::SINGLE_DASH.contains(&flag) {
            *word = format!("-{text}").into();
        }
    }
    let is_command = |word: &OsString| {
        grammar.find_subcommand(word).is_some() || ["help", "-h", "--help", "-V", "--version"].iter().any(|w| word == w)
    };
    if !words.first().is_some_and(is_command) {
        words.insert(0, "serve".into());
    }
    words
}

/// Runs the parser, keeping its complaint and its tip but not its usage text.
fn matches(grammar: &clap::Command, words: &[OsString]) -> Result<ArgMatches> {
    grammar.clone().try_get_matches_from(words).map_err(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        let text = error.to_string();
        let paragraphs = text.trim_start_matches("error: ").split("\n\n");
        let complaint = paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
        anyhow!("{}; see `omni-launch {} --help`", complaint.collect::<Vec<_>>().join("; "), words[0].display())
    })
}

#[cfg(test)]
mod tests;
