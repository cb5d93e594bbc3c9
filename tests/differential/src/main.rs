//! Plays the same seeded verbs calls on rdma-core's provider and on ferroce, and compares what the
//! emulated NIC and the program get. `docs/differences.md` says what is compared, and what may differ.

mod compare;
mod device;
mod differences;
mod model;
mod play;
mod transcript;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use device::{Device, Fault, HnsKernel};
use ferroce_emulator::fabric::Linux;
use model::{Family, Model};
use std::io::BufReader;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

// Its C library functions put the emulated kernel into this process.
use ferroce_preload as _;

/// Compares ferroce with rdma-core's provider on an emulated NIC.
#[derive(Parser)]
struct Args {
    /// The emulated NIC
    #[arg(value_parser = Model::named)]
    model: Model,
    /// The prefix of the rdma-core to compare with, which should be release 65
    #[arg(long, value_name = "PREFIX")]
    rdma_core: Option<PathBuf>,
    /// The ferroce provider [default: the libferroce.so beside this program]
    #[arg(long, value_name = "FILE")]
    provider: Option<PathBuf>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many send requests to get accepted after the probes
    #[arg(long, default_value_t = 5000)]
    requests: u64,
    /// Play only the episode with this number, as a difference names it
    #[arg(long, value_name = "NUMBER", conflicts_with_all = ["seed", "requests"])]
    episode: Option<u64>,
    /// Leave out the probes, which make each invalid or rare call once
    #[arg(long)]
    no_probes: bool,
    /// Make only the probe of this name
    #[arg(long, value_name = "NAME", conflicts_with = "no_probes")]
    probe: Option<String>,
    /// Before the random sequences, post until the queues' 16-bit counters have wrapped
    #[arg(long)]
    wrap: bool,
    /// Put the port of a ConnectX in InfiniBand mode
    #[arg(long)]
    infiniband: bool,
    /// Do not follow each of ferroce's stores to its send ring, which is slow
    #[arg(long)]
    no_watch: bool,
    /// Give ferroce free slots that are full of garbage, while stock's are zero
    #[arg(long)]
    garbage: bool,
    /// Answer as this release of Linux does
    #[arg(long, value_name = "RELEASE", default_value = "6.12")]
    #[arg(value_parser = PossibleValuesParser::new(Linux::NAMES).map(Linux::named))]
    kernel: Linux,
    /// On hip08 and hip09, change the emulator's answers to those of another kernel driver
    #[arg(long, value_name = "DRIVER")]
    hns_kernel: Option<HnsKernel>,
    /// On hip09, let ferroce write direct WQEs, and compare each with the doorbell that it stands for
    #[arg(long)]
    direct_wqe: bool,
    /// Spoil one of ferroce's requests, to show that the comparison notices
    #[arg(long)]
    fault: Option<Fault>,
    /// Only play one side, and print its transcript. The caller preloads the provider
    #[arg(long, value_parser = ["stock", "ferroce"], value_name = "PROVIDER")]
    play: Option<String>,
}

fn play(args: &Args, ferroce: bool) -> Result<()> {
    transcript::start()?;
    let player = play::Player::new(args.model, Device::start(args, ferroce)?)?;
    let context = ferroce_verbs::Context::open_first()?;
    ensure!(context.is_ferroce() == ferroce, "{} drives the device", context.provider_path()?.display());
    drop(context);
    if !args.no_probes {
        player.probe(args.probe.as_deref())?;
    }
    if args.wrap {
        player.wrap_counters()?;
    }
    match args.episode {
        Some(seed) => player.episode(seed)?,
        None => player.play(args.seed, args.requests)?,
    }
    transcript::finish();
    Ok(())
}

fn compare(args: &Args) -> Result<ExitCode> {
    let program = std::env::current_exe()?;
    let provider = args.provider.clone().unwrap_or_else(|| program.with_file_name("libferroce.so"));
    ensure!(provider.exists(), "{} is missing: run `cargo build --release`", provider.display());
    let start = |side: &str| {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).args(["--play", side]).env("FERROCE_LOG", "off");
        command.envs(args.rdma_core.iter().map(|prefix| ("LD_LIBRARY_PATH", prefix.join("lib"))));
        command.envs((side == "ferroce").then_some(("LD_PRELOAD", &provider)));
        // Stock dumps every error CQE.
        command.env("MLX5_DEBUG_FILE", "/dev/null").stdout(Stdio::piped()).spawn()
    };
    let mut players = [start("stock")?, start("ferroce")?];
    let [stock, ours] =
        players.each_mut().map(|player| player.stdout.take().map(BufReader::new).context("no pipe"));
    // The manual's lists are complete for the defaults. Elsewhere a listed probe may agree, or not be made.
    let is_complete =
        args.kernel == Linux::default() && !args.infiniband && !args.no_probes && args.probe.is_none();
    let verdict = compare::compare(&args.model, is_complete, stock?, ours?);
    for (player, side) in players.iter_mut().zip(["stock", "ferroce"]) {
        let status = player.wait()?;
        if !status.success() {
            println!("the {side} player ended with {status}");
        }
    }
    verdict.coverage.iter().for_each(|line| println!("covered {line}"));
    verdict.problems.iter().for_each(|problem| println!("{problem}"));
    let (name, lines, listed, unlisted) =
        (args.model.name, verdict.lines, verdict.listed.len(), verdict.problems.len());
    println!("{name}: {lines} lines compared, {listed} listed differences, {unlisted} others");
    Ok(if unlisted == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn main() -> Result<ExitCode> {
    let mut args = Args::parse();
    args.model = args.model.under(args.kernel);
    ensure!(
        args.hns_kernel.is_none() || args.model.family == Family::Hns,
        "--hns-kernel needs hip08 or hip09"
    );
    let Some(side) = &args.play else { return compare(&args) };
    play(&args, side == "ferroce").inspect_err(|_| transcript::flush()).map(|()| ExitCode::SUCCESS)
}
