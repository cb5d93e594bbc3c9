//! `ferroce run`.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::held_back::HeldBack;
use crate::launch::{Options, Provider, Session};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Which provider drives the device
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    provider: Provider,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut session = Session::start(&args.options)?;
    let mut command = session.command(args.provider, &args.command[0])?;
    command.args(&args.command[1..]);
    let held_back = HeldBack::collect_from(&mut command)?;
    crate::supervise::run(command, || held_back.show())
}
