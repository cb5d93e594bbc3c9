//! Starts workers and talks to them.

use crate::Args;
use crate::protocol::{Command, Hello, Reply, Role};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{self, Child, ChildStdout, Stdio};

/// `ferroce run` on the rdma-core to compare with. Its own flags and the program follow.
pub fn ferroce_run(args: &Args, model: Option<&str>) -> Result<process::Command> {
    let mut command = process::Command::new(std::env::current_exe()?);
    command.arg("run").args(model.iter().flat_map(|model| ["--emulate", model]));
    if let Some(prefix) = &args.rdma_core {
        // That rdma-core's example programs need its own libraries.
        let (prefix, path) = (prefix.canonicalize()?, std::env::var_os("PATH").unwrap_or_default());
        let path =
            std::env::join_paths([prefix.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
        command.env("LD_LIBRARY_PATH", prefix.join("lib")).env("PATH", path);
    }
    Ok(command)
}

/// The coordinator's end of a worker.
pub struct WorkerProcess {
    pub role: Role,
    pub hello: Hello,
    child: Child,
    output: Output,
}

/// What a worker writes.
struct Output {
    replies: BufReader<ChildStdout>,
    /// Its standard error. Providers explain the failures that are timed, so it is shown only if the worker stops.
    messages: File,
}

impl Output {
    fn read(&mut self, role: Role) -> Result<Reply> {
        // A provider may print to standard output, too.
        let is_reply =
            |line: &io::Result<String>| line.as_ref().map_or(true, |line| line.starts_with(['{', '"']));
        let Some(line) = (&mut self.replies).lines().find(is_reply) else {
            self.messages.rewind()?;
            return Err(anyhow!(
                "the {role:?} worker stopped:\n{}",
                io::read_to_string(&self.messages)?.trim_end()
            ));
        };
        Ok(serde_json::from_str(&line?)?)
    }
}

/// Adds a wrapper to `ferroce run`'s command, which preloads `library` in the place of this build's provider.
fn with_provider(command: &mut process::Command, library: &Path) -> Result<()> {
    let library = library.canonicalize()?;
    let is_plain = !library.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
    ensure!(is_plain, "LD_PRELOAD cannot hold {}: it has a space, a colon or a $", library.display());
    command.args(["sh", "-c", r#"unset FERROCE_PROVIDER; LD_PRELOAD=$LD_PRELOAD:$0 exec "$@""#]).arg(library);
    Ok(())
}

impl WorkerProcess {
    pub fn start(args: &Args, model: Option<&str>, role: Role) -> Result<Self> {
        let mut command = ferroce_run(args, model)?;
        command.args(["--provider", if role == Role::Ferroce { "ferroce" } else { "stock" }, "--"]);
        if let (Role::Baseline, Some(library)) = (role, &args.baseline) {
            with_provider(&mut command, library)?;
        }
        let name = role.to_possible_value().context("a role without a name")?;
        command.arg(std::env::current_exe()?).args(["bench", "--worker", name.get_name()]);
        command.args(args.device.iter().flat_map(|device| ["--device", device]));
        if let Some(model) = model {
            command.args(["--emulate", model]).env(ferroce_emulator::linux::NULL_NIC_VARIABLE, "1");
        }
        command.env("MLX5_SINGLE_THREADED", if role == Role::StockBest { "1" } else { "0" });
        // Failures are timed as they are under default settings.
        command.env_remove("FERROCE_LOG");
        let messages = tempfile::tempfile()?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(messages.try_clone()?).spawn()?;
        let mut output =
            Output { replies: BufReader::new(child.stdout.take().context("no pipe")?), messages };
        match output.read(role) {
            Ok(Reply::Hello(hello)) => Ok(Self { role, hello, child, output }),
            other => {
                child.wait()?;
                bail!("expected a greeting, not {:?}", other?)
            }
        }
    }

    pub fn send(&mut self, command: Command) -> Result<()> {
        let line = serde_json::to_string(&command)? + "\n";
        Ok(self.child.stdin.as_ref().context("no pipe")?.write_all(line.as_bytes())?)
    }

    pub fn receive(&mut self) -> Result<Reply> {
        self.output.read(self.role)
    }

    pub fn ask(&mut self, command: Command) -> Result<Reply> {
        self.send(command).and_then(|()| self.receive())
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // `wait` closes the worker's standard input, and the worker then exits.
        let _ = self.child.wait();
    }
}
