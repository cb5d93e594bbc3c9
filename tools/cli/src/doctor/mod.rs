//! `ferroce doctor`.
//!
//! Devices are looked at by child processes, one with ferroce preloaded and one without. Only they see an emulated
//! device, and a provider that crashes takes only them down.

mod findings;
pub mod library;
mod machine_provider;
mod network;
pub mod render;
pub mod survey;

use std::io::Write;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use ferroce_emulator::fabric::daemon::ADDRESS_VARIABLE;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launch::{Options, Provider, Session};
use findings::{Finding, Recommendation};
use network::{Network, Peer};
use survey::Survey;

#[derive(clap::Args)]
pub struct Args {
    /// Pick the GID for the peer at this IP address, from the routing table. Nothing is sent.
    #[arg(long, value_name = "ADDRESS")]
    to: Option<Peer>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
    /// Be the child that looks at the devices
    #[arg(long, hide = true)]
    survey: bool,
}

#[derive(Serialize)]
struct Report {
    /// Whether RDMA can work here.
    ok: bool,
    emulated: bool,
    #[serde(flatten)]
    survey: Survey,
    recommended: Option<Recommendation>,
    findings: Vec<Finding>,
}

/// Runs one of our own commands. Returns its parsed JSON and its standard error.
fn ask<T: DeserializeOwned>(mut command: Command, arguments: [&str; 2]) -> Result<(T, String)> {
    let output = command.args(arguments).env("FERROCE_LOG", "warn").stdin(Stdio::null()).output()?;
    let remarks = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    ensure!(
        output.status.success(),
        "the process that looks at the devices ended with {}. {remarks}",
        output.status
    );
    let answer = serde_json::from_slice(&output.stdout).context("a provider wrote to standard output")?;
    Ok((answer, remarks))
}

/// Looks at the session's devices, through `other` and through ferroce.
pub fn survey(session: &mut Session, other: Provider) -> Result<Survey> {
    const SURVEY: [&str; 2] = ["doctor", "--survey"];
    let this = std::env::current_exe()?;

    let (mut survey, _): (Survey, _) = ask(session.command(other, &this)?, SURVEY)?;
    if !survey.devices.is_empty() {
        survey.add_ferroce_run(
            session.command(Provider::Ferroce, &this).and_then(|command| ask(command, SURVEY)),
        );
    }
    Ok(survey)
}

fn examine(args: &Args) -> Result<Report> {
    let asks_for_fabric = args.options.emulate.is_some() || args.options.fabric.is_some();
    let emulated = asks_for_fabric || std::env::var_os(ADDRESS_VARIABLE).is_some();
    let mut session =
        if asks_for_fabric { Session::start(&args.options)? } else { Session::on_this_machine() };
    let (mut survey, this) = (survey(&mut session, Provider::Usual)?, std::env::current_exe()?);
    let network = match emulated {
        true => Network::Fabric(ask(session.command(Provider::Stock, &this)?, ["fabric", "--json"])?.0),
        false => Network::Host,
    };
    for port in survey.devices.iter_mut().flat_map(|device| &mut device.ports) {
        port.netdevs = port.netdev_names().iter().filter_map(|name| network.netdev(name)).collect();
    }
    let (recommended, findings) = findings::judge(&survey, &network, args.to.as_ref());
    Ok(Report { ok: !findings.iter().any(Finding::is_error), emulated, survey, recommended, findings })
}

pub fn main(args: Args) -> Result<ExitCode> {
    if args.survey {
        serde_json::to_writer(std::io::stdout(), &Survey::take())?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = examine(&args)?;
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    // anstream keeps the colours only for a terminal that wants them.
    anstream::stdout().write_all(text.as_bytes())?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
