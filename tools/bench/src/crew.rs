//! Starts workers and talks to them.

use crate::Args;
use crate::protocol::{Command, Hello, Reply, Role};
use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, Child, ChildStdout, Stdio};

/// `ferroce run` on the rdma-core to compare with. Its own flags and the program follow.
pub fn ferroce_run(args: &Args, model: Option<&str>) -> Result<process::Command> {
    let mut command = process::Command::new(std::env::current_exe()?);
    command.arg("run").args(model.iter().flat_map(|model| ["--emulate", model]));
    if let Some(prefix) = &args.rdma_core {
        // Its example programs go with its libraries.
        let (prefix, path) = (prefix.canonicalize()?, std::env::var_os("PATH").unwrap_or_default());
        let path =
            std::env::join_paths([prefix.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
        command.env("LD_LIBRARY_PATH", prefix.join("lib")).env("PATH", path);
    }
    Ok(command)
}

/// The coordinator's end of a worker.
pub struct Member {
    pub role: Role,
    pub hello: Hello,
    child: Child,
    replies: BufReader<ChildStdout>,
}

fn read(replies: &mut impl BufRead, role: Role) -> Result<Reply> {
    // A provider may print, too.
    let line = replies.lines().find(|line| line.as_ref().map_or(true, |line| line.starts_with(['{', '"'])));
    Ok(serde_json::from_str(&line.with_context(|| format!("the {role:?} worker stopped"))??)?)
}

impl Member {
    pub fn start(args: &Args, model: Option<&str>, role: Role) -> Result<Self> {
        let mut command = ferroce_run(args, model)?;
        if role != Role::Ferroce {
            command.args(["--provider", "stock"]);
        }
        let name = role.to_possible_value().context("a role without a name")?;
        command.arg("--").arg(std::env::current_exe()?).args(["bench", "--worker", name.get_name()]);
        command.args(args.device.iter().flat_map(|device| ["--device", device]));
        if let Some(model) = model {
            command.args(["--emulate", model]).env(ferroce_emulator::kernel::NULL_NIC_VARIABLE, "1");
        }
        command.env("MLX5_SINGLE_THREADED", if role == Role::StockBest { "1" } else { "0" });
        // Probing for what a NIC lacks is no cause for warnings.
        command.env("FERROCE_LOG", "off");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut replies = BufReader::new(child.stdout.take().context("no pipe")?);
        match read(&mut replies, role) {
            Ok(Reply::Hello(hello)) => Ok(Self { role, hello, child, replies }),
            other => {
                child.wait()?;
                bail!("expected a greeting, not {:?}", other?)
            }
        }
    }

    pub fn tell(&mut self, command: Command) -> Result<()> {
        let line = serde_json::to_string(&command)? + "\n";
        Ok(self.child.stdin.as_ref().context("no pipe")?.write_all(line.as_bytes())?)
    }

    pub fn hear(&mut self) -> Result<Reply> {
        read(&mut self.replies, self.role)
    }

    pub fn ask(&mut self, command: Command) -> Result<Reply> {
        self.tell(command).and_then(|()| self.hear())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.child.wait();
    }
}
