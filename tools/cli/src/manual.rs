//! Man pages and shell completions, from the command line's own definition.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    directory: PathBuf,
}

pub fn completions(args: Completions, mut command: clap::Command) -> Result<ExitCode> {
    // Written at once, because the generator panics at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ferroce", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(args: Pages, command: clap::Command) -> Result<ExitCode> {
    clap_mangen::generate_to(command, &args.directory)
        .with_context(|| format!("cannot write to {}", args.directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
