//! `omni-launch`: reads the settings, finds the model, starts the workers and puts the gateway in front of them.
//!
//! Standard output carries only results. Logs go to standard error, and so does the one line that any failure ends in.

mod adapters;
mod batch;
mod cli;
mod cluster;
mod commands;
mod device;
mod frontend;
mod model;
mod port;
mod signals;
mod terminal;

use std::process::ExitCode;

use crate::cli::{Command, LogFormat};

fn main() -> ExitCode {
    let mut notices = Vec::new();
    let command = cli::parse(&mut notices);
    let log_format = command.as_ref().map_or(LogFormat::Text, Command::log_format);
    terminal::start_logging(log_format);
    notices.iter().for_each(|notice| tracing::warn!("{notice}"));
    match command.and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::print_error(&error, log_format);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    if let Command::Serve(cli::Serve { parent_pid: Some(parent), .. }) = command {
        signals::exit_with_parent(parent)?;
    }
    match command {
        Command::Serve(args) if args.nodes.node_rank > 0 => block_on(1, commands::node::run(args)),
        Command::Serve(args) => block_on(4, commands::serve::run(args)),
        Command::Generate(args) => block_on(1, commands::generate::run(args)),
        Command::Bench(args) => commands::bench::run(&args),
        Command::Scaling(args) => block_on(4, commands::scaling::run(args)),
        Command::Plan(args) => commands::plan::run(&args),
        Command::Doctor(args) if args.links && !args.library_path => block_on(1, commands::doctor::links(args)),
        Command::Doctor(args) => commands::doctor::run(&args),
        Command::Probe(args) => commands::probe::run(&args),
        Command::Inventory => commands::inventory::run(),
        Command::Worker(_) => block_on(1, commands::worker::run()),
        Command::Gauge(_) => block_on(1, commands::worker::run_gauge()),
    }
}

/// Runs a command on this thread, with a few more for I/O; heavy work has threads of its own. A download that is
/// still under way does not hold up the exit.
fn block_on(threads: usize, command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}
