//! `ferroce bench`: the CPU time of ferroce and of rdma-core's providers, through the public verbs calls.
//!
//! This process only coordinates. Each provider lives in a worker process of its own. The workers are
//! pinned to one core and take turns in short rounds, so that whatever else the machine does hits all alike.

mod case;
mod emulator;
mod measure;
mod protocol;
mod report;
mod tracer;
mod worker;
mod workers;

use anyhow::{Context, Result, ensure};
use report::Report;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

/// A part of the benchmark.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Part {
    /// Posting, polling and arming
    Data,
    /// The data part, with a count of the instructions of each post
    Profile,
    /// Making and destroying objects: time and system calls
    Control,
    /// Memory per object, and 50,000 QPs against 5,000
    Memory,
    /// The emulator itself against loopback TCP; needs perftest and qperf
    Emulator,
}

/// The command line of `ferroce bench`.
#[derive(clap::Args)]
pub struct Args {
    /// Use an emulated NIC that only checks and completes requests: cx5, cx3, hip08, hip09, or all
    #[arg(long, value_name = "MODEL", value_delimiter = ',')]
    emulate: Vec<String>,
    /// The real device to time over a loopback QP [default: the first]
    #[arg(long, value_name = "NAME", conflicts_with = "emulate")]
    device: Option<String>,
    /// Compare with the rdma-core that is installed under this prefix [default: the system's]
    #[arg(long, value_name = "PREFIX")]
    rdma_core: Option<PathBuf>,
    /// Also time this other build of libferroce.so, and compare with it
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Time only the everyday cases, and leave out the floors and stock's best
    #[arg(long)]
    everyday: bool,
    /// Time only the data-path cases whose names hold this text; may be repeated
    #[arg(long = "case", value_name = "TEXT")]
    cases: Vec<String>,
    /// The parts to run [default: data and control; data alone with --case or --everyday]
    #[arg(long, value_name = "PART", value_delimiter = ',', ignore_case = true)]
    parts: Vec<Part>,
    /// Instructions per cycle on a core that is not shared, for a host whose cores are shared for minutes at a time
    /// [default: the most that is measured]
    #[arg(long, value_name = "READING", default_value_t = 0.0, hide_default_value = true)]
    gauge: f64,
    /// Take few samples, of fewer QPs: enough to see that everything runs, not to quote
    #[arg(long)]
    quick: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write performance.md, its tables and its chart to this directory
    #[arg(long, value_name = "DIRECTORY")]
    page: Option<PathBuf>,
    #[arg(long, hide = true)]
    worker: Option<protocol::Role>,
}

impl Args {
    fn wants(&self, part: Part) -> bool {
        let needed = part == Part::Data && self.parts.contains(&Part::Profile);
        let usual = part == Part::Data || part == Part::Control && self.cases.is_empty() && !self.everyday;
        if self.parts.is_empty() { usual } else { needed || self.parts.contains(&part) }
    }

    /// The models to emulate, or `None` alone for the machine's own NIC.
    fn models(&self) -> Result<Vec<Option<&'static str>>> {
        let known =
            ferroce_emulator::model::MODELS.iter().map(|model| model.identity().name).collect::<Vec<_>>();
        let mut models = Vec::new();
        for name in self.emulate.iter().map(|name| name.trim().to_lowercase()) {
            let before = models.len();
            models.extend(
                known.iter().filter(|&&model| name == "all" || name == model).map(|&model| Some(model)),
            );
            ensure!(
                models.len() > before,
                "there is no model {name:?}: choose from {}, or all",
                known.join(", ")
            );
        }
        Ok(if models.is_empty() { vec![None] } else { models })
    }
}

/// The file that holds the floor's code.
pub const FLOOR_LIBRARY: &str = "libferroce_floor.so";

/// Runs `ferroce bench`. `find_floor` gives a path from which [`FLOOR_LIBRARY`] can be loaded.
pub fn main(args: Args, find_floor: impl FnOnce() -> Result<OsString>) -> Result<ExitCode> {
    if let Some(role) = args.worker {
        let floor = role.is_floor().then(find_floor).transpose()?;
        return worker::main(role, args.device, !args.emulate.is_empty(), floor).map(|()| ExitCode::SUCCESS);
    }
    if let Some(baseline) = &args.baseline {
        ensure!(
            baseline.is_file(),
            "--baseline needs a libferroce.so, and {} is no file",
            baseline.display()
        );
    }
    if let Some(library) = args.rdma_core.as_ref().map(|prefix| prefix.join("lib/libibverbs.so.1")) {
        ensure!(library.exists(), "--rdma-core names no installation: {} is missing", library.display());
    }
    let models = args.models()?;
    let emulator_only = args.wants(Part::Memory) || args.wants(Part::Emulator);
    ensure!(models != [None] || !emulator_only, "the memory and emulator parts need --emulate");
    if let Some(directory) = &args.page {
        ensure!(directory.is_dir(), "--page needs a directory, and {} is none", directory.display());
    }

    let mut report = Report::new(args.wants(Part::Memory))?;
    if args.parts != [Part::Emulator] {
        for &model in &models {
            report.nics.push(measure::nic(&args, model)?);
        }
    }
    if let (true, Some(model)) = (args.wants(Part::Emulator), models[0]) {
        report.emulator = Some(emulator::measure(&args, model)?);
    }
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report::tables(&report) };
    std::io::Write::write_all(&mut std::io::stdout(), (text + "\n").as_bytes())?;
    if let Some(directory) = &args.page {
        report::write_pages(&report, directory)
            .with_context(|| format!("cannot write to {}", directory.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
