//! From the command line, the environment and a file to one [`Command`].
//!
//! Settings from the file and the environment become flags, which are placed before the user's own. When a flag is
//! given twice, the last wins, except that the user's own lists of adapters add up. Every setting thus has one
//! definition and one parser, wherever it comes from.

mod adapters;
mod args;
mod cluster;
mod defaults;
mod doctor;
mod figures;
mod file;
mod images;
mod layers;
mod memory;
mod mistakes;
mod parts;
mod peer;
mod positional;
mod quantization;
mod scaling;
mod secret;
mod tls;
mod translation;

use std::any::TypeId;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};

pub use self::adapters::AdapterFlags;
pub use self::args::*;
pub use self::cluster::{MAX_DEGREE, Nodes, Parallel};
pub use self::doctor::{Doctor, Measuring};
pub use self::figures::HostSpeeds;
pub use self::scaling::Scaling;

/// The commands that take settings from the environment and a file.
const CONFIGURABLE: [&str; 5] = ["serve", "generate", "plan", "doctor", scaling::COMMAND];

/// Reads this process's settings. Warnings are added to `notices`, since logging cannot start until its settings are
/// known. For `--help` and `--version`, prints and exits.
pub fn parse(notices: &mut Vec<String>) -> Result<Command> {
    parse_from(std::env::args_os().skip(1).collect(), &layers::environment(), notices)
}

fn parse_from(words: Vec<OsString>, environment: &layers::Environment, notices: &mut Vec<String>) -> Result<Command> {
    let grammar = grammar();
    mistakes::check_command(words.first(), &grammar)?;
    let mut words = normalize(words, &grammar);
    let mut matches = matches(&grammar, &words)?;
    if let Some((name, given)) = matches.subcommand().filter(|(name, _)| CONFIGURABLE.contains(name)) {
        let config = given.get_one::<PathBuf>("config").map(PathBuf::as_path);
        let mut flags = layers::flags(&grammar, name, config, environment, notices)?;
        // A list on the command line replaces a layer's, where the parser would join the two.
        let arguments = grammar.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
        let lists = arguments.filter(|arg| matches!(arg.get_action(), ArgAction::Append));
        for long in lists.filter(|arg| given.contains_id(arg.get_id().as_str())).filter_map(Arg::get_long) {
            flags.retain(|flag| !flag.starts_with(&format!("--{long}=")));
        }
        words.splice(1..1, flags.into_iter().map(OsString::from));
        matches = self::matches(&grammar, &words)?;
        let (name, given) = matches.subcommand().expect("the command is as before");
        notices.extend(peer::review(given)?);
        let command = grammar.find_subcommand(name).expect("the command was parsed");
        notices.extend(positional::check_lists(command, given, &words));
        // `doctor` has none of the flags that stand in.
        let stand_ins = if name == "doctor" { Vec::new() } else { translation::translate(given, notices)? };
        if !stand_ins.is_empty() {
            let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
            words.splice(end..end, stand_ins.into_iter().map(OsString::from));
            matches = self::matches(&grammar, &words)?;
        }
    }
    let mut command = Command::from_arg_matches(&matches)?;
    if let Command::Serve(Serve { positional_model, engine: Engine { model, .. }, .. })
    | Command::Scaling(Scaling { positional_model, engine: Engine { model, .. }, .. })
    | Command::Plan(PlanArgs { positional_model, model, .. }) = &mut command
        && let Some(positional) = positional_model.take()
    {
        *model = positional;
    }
    if let Command::Serve(Serve { api_key, served_model_name, .. }) = &mut command {
        *api_key = secret::split_keys(api_key, notices);
        served_model_name.iter_mut().for_each(|name| *name = name.trim().into());
    }
    Ok(command)
}

/// Every command with its flags, vLLM's among them.
fn grammar() -> clap::Command {
    let ours = Command::command().no_binary_name(true).bin_name("omni-launch");
    let configurable = |command: clap::Command| {
        let is_new = |peer: &Arg| command.get_arguments().all(|own| own.get_long() != peer.get_long());
        let peers: Vec<_> = peer::args().filter(is_new).collect();
        command.mut_args(settable).args(peers)
    };
    CONFIGURABLE.iter().fold(ours, |grammar, name| grammar.mut_subcommand(name, configurable))
}

/// Lets a switch be given `=true` or `=false`, which is how a file or a variable sets it. One that is not given is off, or
/// `None` if its field is an `Option`.
fn settable(arg: Arg) -> Arg {
    if arg.get_value_parser().type_id() != TypeId::of::<bool>() {
        return arg;
    }
    let arg = if matches!(arg.get_action(), ArgAction::SetTrue) { arg.default_value("false") } else { arg };
    let arg = arg.action(ArgAction::Set).value_parser(BoolishValueParser::new()).value_name("BOOL");
    let arg = arg.num_args(0..=1).require_equals(true).default_missing_value("true");
    arg.hide_default_value(true).hide_possible_values(true)
}

/// Supplies the default command, and rewrites `--max_queue` as `--max-queue`, `-tp` as `--tp`, and
/// `--emulate-links 25` with `=`.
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
    scaling::name_command(&mut words);
    peer::respell(&mut words);
    positional::join_optional_values(&mut words, grammar);
    words
}

/// Runs the parser. For `--help` and `--version`, prints and exits.
fn matches(grammar: &clap::Command, words: &[OsString]) -> Result<ArgMatches> {
    grammar.clone().try_get_matches_from(words).map_err(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        mistakes::explain(error, grammar, words)
    })
}

#[cfg(test)]
mod property_tests;
#[cfg(test)]
mod tests;
