//! The `ferroce` command. Each subcommand is a module with an `Args` and a `main`.

mod doctor;
mod expect_traffic;
mod fabric;
mod fabric_daemon;
mod fabric_view;
mod held_back;
mod launch;
mod libraries;
mod manual;
mod provider;
mod run;
mod selftest;
mod supervise;
mod topology;
#[cfg(test)]
mod topology_noise;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A userspace driver for RoCE NICs, and an emulated NIC to run it on.
#[derive(Parser)]
#[command(name = "ferroce", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with ferroce driving the machine's devices, or an emulated one
    Run(run::Args),
    /// Check devices, providers and limits, and say which GID index to use
    Doctor(doctor::Args),
    /// Run checked traffic on each device, through ferroce and rdma-core's own provider, and compare
    Selftest(selftest::Args),
    /// Show or change a running emulated fabric
    Fabric(fabric::Args),
    /// Time ferroce against rdma-core's own provider
    Bench(ferroce_bench::Args),
    /// Make ferroce the machine's provider, or undo that
    Provider(provider::Args),
    /// Print a script that completes this command's arguments
    Completions(manual::Completions),
    /// Write the man pages to a directory
    #[command(hide = true)]
    Man(manual::Pages),
    /// Serve a named fabric until its last user leaves
    #[command(hide = true)]
    FabricDaemon,
}

fn bench(args: ferroce_bench::Args) -> anyhow::Result<ExitCode> {
    let mut held = Vec::new();
    ferroce_bench::main(args, || {
        libraries::Library::find(ferroce_bench::FLOOR_LIBRARY)?.preloadable(&mut held)
    })
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Selftest(args) => selftest::main(args),
        Command::Fabric(args) => fabric::main(args),
        Command::Bench(args) => bench(args),
        Command::Provider(args) => provider::main(args),
        Command::Completions(args) => manual::completions(args, Cli::command()),
        Command::Man(args) => manual::pages(args, Cli::command()),
        Command::FabricDaemon => fabric_daemon::main(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("ferroce: {error:#}");
        ExitCode::FAILURE
    })
}
