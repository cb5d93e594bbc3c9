//! `ferroce run`.

use std::ffi::OsString;
use std::process::ExitCode;

use ferroce_emulator::fabric::strict::FindingsMark;
use ferroce_emulator::{Kernel, Machine};

use crate::expect_traffic::ExpectedTraffic;
use crate::held_back::HeldBack;
use crate::launch::{Options, Provider, Session};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Which provider drives the device
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    provider: Provider,
    /// Fail if no byte went over the emulated NIC, as when a library falls back to TCP
    #[arg(long)]
    expect_traffic: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let is_emulated = args.options.emulate.is_some() || args.options.fabric.is_some();
    anyhow::ensure!(is_emulated || !args.expect_traffic, "--expect-traffic needs --emulate or --fabric");
    let mut session = Session::start(&args.options)?;
    let mut command = session.command(args.provider, &args.command[0])?;
    command.args(&args.command[1..]);
    let held_back = HeldBack::collect_from(&mut command)?;
    let strict = session.kernel.map(StrictRun::begin).transpose()?.flatten();
    let traffic = session.kernel.filter(|_| args.expect_traffic).map(ExpectedTraffic::begin).transpose()?;
    crate::supervise::run(command, |succeeded| {
        // The command's signal may end this process next.
        drop(session);
        if !succeeded {
            held_back.show();
        }
        strict.as_ref().is_none_or(StrictRun::is_clean) & traffic.is_none_or(ExpectedTraffic::has_come)
    })
}

/// A run on a strict fabric.
struct StrictRun {
    kernel: &'static Kernel,
    start: FindingsMark,
}

impl StrictRun {
    fn begin(kernel: &'static Kernel) -> anyhow::Result<Option<Self>> {
        let machine = kernel.lock()?;
        let fabric = machine.fabric();
        Ok(fabric.settings.strict.then(|| Self { kernel, start: fabric.findings.mark() }))
    }

    /// Whether the fabric has had no finding since the start. It repeats the first, since the command may have
    /// hidden its processes' standard error.
    fn is_clean(&self) -> bool {
        let read =
            |machine: Machine| (machine.fabric().findings.since(self.start), machine.fabric().settings.seed);
        let Ok(((count, first), seed)) = self.kernel.lock().map(read) else { return false };
        if count > 0 {
            let findings = if count == 1 { "1 finding".into() } else { format!("{count} findings") };
            let first = first.map_or(String::new(), |text| format!(" The first:\nferroce:   {text}"));
            eprintln!("ferroce: the run fails: --strict --seed {seed} made {findings}.{first}");
        }
        count == 0
    }
}
