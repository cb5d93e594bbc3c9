//! `ferroce selftest`.
//!
//! Each port is tried by one child process for each provider, so a crash or a hang is a result like any other.

mod cases;
mod link;
mod report;
mod traffic;
mod verdict;

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::doctor::survey::{Device, Port};
use crate::launch::{Options, Provider, Session};
use cases::{CASES, Outcome};
use link::{Api, Loopback};
use report::{PortReport, Report};

/// Each case through each API.
const RUNS: usize = 2 * CASES.len();

#[derive(clap::Args)]
pub struct Args {
    /// Test only this device [default: all that ferroce drives]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Use this GID index [default: the one that `ferroce doctor` recommends]
    #[arg(short, long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Give up after this long. One request may take a tenth of it.
    #[arg(long, value_name = "SECONDS", default_value_t = 50, value_parser = clap::value_parser!(u32).range(2..))]
    timeout: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
    /// Be the child that does this job
    #[arg(long, hide = true)]
    job: Option<String>,
}

/// One port through one provider.
#[derive(Serialize, Deserialize)]
struct Job {
    device: String,
    port: u8,
    gid_index: u8,
    through_ferroce: bool,
    timeout: u32,
}

impl Job {
    /// Prints an outcome for each case and API, a line at a time.
    fn work(&self) -> Result<()> {
        // SAFETY: alarm has no preconditions. Its signal ends this process, wherever that hangs.
        unsafe { libc::alarm(self.timeout / 2) };
        let context = ferroce_verbs::Context::open_named(Some(&self.device))?;
        ensure!(context.is_ferroce() == self.through_ferroce, "another provider has taken {}", self.device);
        let patience = Duration::from_secs(self.timeout.into()) / 10;
        let print = |outcome: Outcome| serde_json::to_string(&outcome).map(|line| println!("{line}"));
        let loopback = match Loopback::new(context, self.port, self.gid_index, patience) {
            Ok(loopback) => loopback,
            Err(error) => return Ok(print(Outcome::Failed { fault: format!("{error:#}") })?),
        };
        for case in CASES {
            for api in [Api::Classic, Api::Extended] {
                print(case.run(&loopback, api))?;
            }
        }
        Ok(())
    }

    fn command(&self, session: &mut Session) -> Result<Command> {
        let provider = if self.through_ferroce { Provider::Ferroce } else { Provider::Stock };
        let mut command = session.command(provider, std::env::current_exe()?)?;
        command.args(["selftest", "--job", &serde_json::to_string(self)?]);
        // Explanations hold addresses, so they go to the user and not into the report.
        command.stdin(Stdio::null()).stderr(Stdio::inherit());
        Ok(command)
    }
}

/// Runs a job. If it ends early, the case that it had reached has failed.
fn outcomes(command: Option<Command>) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    if let Some(mut command) = command {
        let output = command.output()?;
        // Stock providers print on standard output too.
        let lines = output.stdout.split(|&byte| byte == b'\n');
        outcomes.extend(lines.filter_map(|line| serde_json::from_slice(line).ok()));
        if !output.status.success() {
            let fault = match output.status.signal() {
                Some(libc::SIGALRM) => "the time was up".into(),
                _ => format!("the test ended with {}", output.status),
            };
            // A crash while the device is being closed counts against the last case.
            outcomes.truncate(RUNS - 1);
            outcomes.push(Outcome::Failed { fault });
        }
    }
    outcomes.resize(RUNS, Outcome::NotRun);
    Ok(outcomes)
}

/// The commands for the stock provider and for ferroce, or why the port is left out.
type Plan = Result<[Option<Command>; 2], &'static str>;

fn plan(
    args: &Args,
    session: &mut Session,
    device: &Device,
    port: &Port,
    gid_index: Option<u8>,
) -> Result<Plan> {
    let gid_index = match gid_index {
        _ if !device.provider_under_ferroce_run.is_ferroce() => return Ok(Err("ferroce does not drive it")),
        _ if !port.is_active() => return Ok(Err("the port is not active")),
        Some(index) if port.gids.iter().any(|gid| gid.index == u32::from(index)) => index,
        Some(_) => return Ok(Err("that GID index is empty")),
        None => return Ok(Err("the port has no usable GID")),
    };
    let mut command = |through_ferroce| {
        Job {
            device: device.name.clone(),
            port: port.number,
            gid_index,
            through_ferroce,
            timeout: args.timeout,
        }
        .command(session)
    };
    let has_stock = device.provider.name.is_some() && !device.provider.is_ferroce();
    Ok(Ok([has_stock.then(|| command(false)).transpose()?, Some(command(true)?)]))
}

fn test(args: &Args) -> Result<Report> {
    let mut session = Session::start(&args.options)?;
    let mut survey = crate::doctor::survey(&mut session, Provider::Stock)?;
    if let Some(wanted) = &args.device {
        let names: Vec<_> = survey.devices.iter().map(|device| device.name.clone()).collect();
        survey.devices.retain(|device| device.name == wanted.trim());
        ensure!(!survey.devices.is_empty(), "no device is named {wanted}; there is {}", names.join(", "));
    }
    let ports = thread::scope(|scope| {
        let mut running = Vec::new();
        for (device, number) in survey.devices.iter().zip(1..) {
            eprintln!("ferroce: device {number} of the report is {}", device.name);
            for port in &device.ports {
                let gid_index =
                    args.gid_index.or(port.recommended_gid_index.and_then(|it| it.try_into().ok()));
                let (plan, heading) = (
                    plan(args, &mut session, device, port, gid_index)?,
                    PortReport::new(number, device, port, gid_index),
                );
                running.push(scope.spawn(move || match plan {
                    Ok([stock, ferroce]) => Ok(heading.with_outcomes(&outcomes(stock)?, &outcomes(ferroce)?)),
                    Err(reason) => Ok(heading.left_out(reason)),
                }));
            }
        }
        running
            .into_iter()
            .map(|thread| thread.join().ok().context("a thread failed")?)
            .collect::<Result<_>>()
    })?;
    Ok(Report::new(&survey, ports))
}

pub fn main(args: Args) -> Result<ExitCode> {
    if let Some(job) = &args.job {
        return serde_json::from_str::<Job>(job)?.work().map(|()| ExitCode::SUCCESS);
    }
    let report = test(&args)?;
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    anstream::stdout().write_all(text.as_bytes())?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
