//! How a program is run: on which device, through which provider and rdma-core.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::artefacts::{artefact, is_root};
use crate::confinement::{Confinement, become_user};
use crate::private_tmp::PrivateTmp;
use crate::{Filter, Outcome, RdmaCore, Running};

/// The user that programs on the emulator run as, when the tests run as root.
pub const NOBODY: u32 = 65534;

/// Who drives the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// `libferroce.so`.
    Ferroce,
    /// rdma-core's own.
    Stock,
}

/// The circumstances of a run. A setup and its clones share one fabric.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(crate) model: Option<String>,
    fabric: String,
    pub(crate) provider: Provider,
    pub(crate) rdma_core: RdmaCore,
    flags: Vec<OsString>,
    environment: Vec<(String, OsString)>,
    timeout: Duration,
    confinement: Option<Confinement>,
    tmp: Option<Arc<PrivateTmp>>,
}

impl Setup {
    /// An emulated NIC on a fabric of its own, through ferroce and the system's rdma-core, without root.
    pub fn emulated(model: &str) -> Self {
        Self { model: Some(model.to_owned()), ..Self::kernel() }
    }

    /// The running kernel's devices, as the present user. For tests that run under `tools/in-vm`.
    pub fn kernel() -> Self {
        static FABRICS: AtomicU32 = AtomicU32::new(0);
        Self {
            model: None,
            fabric: format!("test-{}-{}", process::id(), FABRICS.fetch_add(1, Ordering::Relaxed)),
            provider: Provider::Ferroce,
            rdma_core: RdmaCore::System,
            flags: Vec::new(),
            environment: Vec::new(),
            timeout: Duration::from_secs(120),
            confinement: None,
            tmp: None,
        }
    }

    /// Chooses who drives the device.
    pub fn provider(self, provider: Provider) -> Self {
        Self { provider, ..self }
    }

    /// Chooses the libraries, and the example programs that come with them.
    pub fn rdma_core(self, rdma_core: RdmaCore) -> Self {
        Self { rdma_core, ..self }
    }

    /// Adds flags of `ferroce run`, separated by spaces.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(OsString::from));
        self
    }

    /// Adds a flag of `ferroce run` whose value may hold spaces.
    pub fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.flags.extend([name.into(), value.as_ref().to_owned()]);
        self
    }

    /// Sets an environment variable. Programs inherit none, and start with `FERROCE_LOG=info`.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Changes how long a program may take before it is killed and the test fails.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs programs as this user, with no capabilities and under a seccomp filter. That takes root.
    pub fn confined(self, user: u32, filter: Filter) -> Self {
        Self { confinement: Some(Confinement { user, filter }), ..self }
    }

    /// Gives the programs of this setup and its clones an empty `/tmp`, which hides [`scratch`](crate::scratch) too.
    pub fn private_tmp(self) -> Self {
        Self { tmp: Some(Arc::new(PrivateTmp::new().expect("a temporary directory"))), ..self }
    }

    /// The name that `--fabric` is given.
    pub fn fabric(&self) -> &str {
        &self.fabric
    }

    /// Runs a command line, split at spaces, under `ferroce run`.
    pub fn run(&self, line: &str) -> Outcome {
        self.spawn(line.split_whitespace()).wait()
    }

    /// Starts a program under `ferroce run`.
    pub fn spawn(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Running {
        let mut command = self.command(artefact("ferroce"));
        command.arg("run");
        if let Some(model) = &self.model {
            command.args(["--emulate", model, "--fabric", &self.fabric]);
        }
        if self.provider == Provider::Stock {
            command.args(["--provider", "stock"]);
        }
        command.args(&self.flags).arg("--").args(argv);
        self.start(command)
    }

    /// Starts `ferroce-check` under `ferroce run`, with these arguments, separated by spaces.
    pub fn check(&self, arguments: &str) -> Running {
        self.spawn(
            [artefact("ferroce-check")].into_iter().chain(arguments.split_whitespace().map(Into::into)),
        )
    }

    /// Runs `ferroce` itself with these arguments, separated by spaces.
    pub fn ferroce(&self, arguments: &str) -> Outcome {
        let mut command = self.command(artefact("ferroce"));
        command.args(arguments.split_whitespace());
        self.start(command).wait()
    }

    /// A bare command with this setup's user, environment and rdma-core, for [`Self::start`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let mut path = OsString::new();
        command.env_clear().current_dir("/").env("FERROCE_LOG", "info");
        if let Some(prefix) = self.rdma_core.prefix() {
            command.env("LD_LIBRARY_PATH", prefix.join("lib"));
            path.push(prefix.join("bin:"));
        }
        path.push("/usr/bin:/bin:/usr/sbin:/sbin");
        command.env("PATH", path).envs(self.environment.iter().cloned());
        if self.model.is_none() {
            command.envs(std::env::var_os("IN_VM").map(|kernel| ("IN_VM", kernel)));
        }
        if let Some(tmp) = self.tmp.clone() {
            // SAFETY: it makes only system calls.
            unsafe { command.pre_exec(move || tmp.enter()) };
        }
        if let Some(confinement) = self.confinement.clone() {
            // SAFETY: it makes only system calls.
            unsafe { command.pre_exec(move || confinement.enter()) };
        } else if self.model.is_some() && is_root() && self.tmp.is_some() {
            // SAFETY: it makes only system calls. `Command::uid` would give up root before the mounts.
            unsafe { command.pre_exec(|| become_user(NOBODY)) };
        } else if self.model.is_some() && is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Starts a command with this setup's timeout, and collects its output.
    pub fn start(&self, command: Command) -> Running {
        Running::start(command, self.provider, self.timeout)
    }
}
