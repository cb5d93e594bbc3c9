//! Prepares commands that run on a chosen provider, and on real or emulated devices.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferroce_emulator::fabric::daemon::{
    ADDRESS_VARIABLE, Address, Lifetime, Link, MAX_NAME, MAX_PATH, SocketFile,
};
use ferroce_emulator::fabric::{Linux, Settings};
use ferroce_emulator::linux::{explain_refusal, spawn};
use ferroce_emulator::model::{self, MODELS};
use ferroce_emulator::{Errno, Kernel};

use crate::libraries::{EMULATOR, Library, PROVIDER};

/// With the value `stock`, the provider stands aside however it was loaded.
const PROVIDER_VARIABLE: &str = "FERROCE_PROVIDER";

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Provider {
    /// This project's
    #[default]
    Ferroce,
    /// rdma-core's own
    Stock,
    /// Whichever the program would get by itself
    #[value(skip)]
    Usual,
}

/// Which devices to run on.
#[derive(Clone, Default, clap::Args)]
pub struct Options {
    /// Run on an emulated NIC of this model
    #[arg(long, value_name = "MODEL", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(MODELS.iter().map(|model| model.identity().name)))]
    pub emulate: Option<String>,
    /// Join your fabric of this name, or with --emulate create it; for containers, a path in a folder that they share
    #[arg(long, value_name = "NAME", value_parser = fabric_name)]
    pub fabric: Option<String>,
    /// Answer as this release of Linux does [default: 6.12]
    #[arg(long, value_name = "RELEASE", requires = "emulate")]
    #[arg(value_parser = PossibleValuesParser::new(Linux::NAMES).map(Linux::named))]
    pub kernel: Option<Linux>,
    /// Limit the memory that each process may pin, such as 64K or 8M [default: unlimited]
    #[arg(long, value_name = "SIZE", requires = "emulate", value_parser = size)]
    pub memlock: Option<u64>,
    /// Report this size of CPU cache line to the provider [default: 64]
    #[arg(long, value_name = "BYTES", requires = "emulate")]
    #[arg(value_parser = PossibleValuesParser::new(["64", "128"]).try_map(|bytes| bytes.parse::<u32>()))]
    pub cache_line: Option<u32>,
    /// Run requests that have their owner bit before any doorbell, as cx3 and the hns models may
    #[arg(long, requires = "emulate")]
    pub read_ahead: bool,
    /// Give hip09 its direct WQEs on x86-64 too, where rdma-core's own provider crashes on them
    #[arg(long, requires = "emulate")]
    pub direct_wqe: bool,
    /// Have the NIC take its time, and fail if it finds a mistake in how the program uses its buffers
    #[arg(long, requires = "emulate")]
    pub strict: bool,
    /// Choose the delays of --strict [default: 1]
    #[arg(long, value_name = "N", requires = "strict")]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub shape: crate::topology::Flags,
}

fn size(text: &str) -> Result<u64> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(u64::MAX);
    }
    Ok(parse_size::Config::new().with_binary().parse_size(text.trim())?)
}

/// Checks the name of a fabric, or makes the path of its socket absolute.
pub fn fabric_name(text: &str) -> Result<String> {
    let name = text.trim();
    if ["/", "./", "../"].iter().any(|start| name.starts_with(start)) {
        let path = std::path::absolute(name)?
            .into_os_string()
            .into_string()
            .map_err(|_| anyhow!("the path is not UTF-8"))?;
        ensure!(
            path.len() <= MAX_PATH,
            "the absolute path of a fabric's socket has at most {MAX_PATH} bytes"
        );
        return Ok(path);
    }
    ensure!((1..=MAX_NAME).contains(&name.len()), "a fabric's name has 1 to {MAX_NAME} bytes");
    Ok(name.into())
}

impl Options {
    /// `base`, with what the options change.
    fn settings(&self, base: Settings) -> Settings {
        Settings {
            linux: self.kernel.unwrap_or(base.linux),
            memlock: self.memlock.unwrap_or(base.memlock),
            cache_line: self.cache_line.unwrap_or(base.cache_line),
            read_ahead: self.read_ahead || base.read_ahead,
            direct_wqe: self.direct_wqe || base.direct_wqe,
            strict: self.strict || base.strict,
            seed: self.seed.unwrap_or(base.seed),
        }
    }

    fn create_fabric(&self, model: &str) -> Result<&'static Kernel> {
        let kernel =
            Kernel::create(self.settings(Settings::default())).context("cannot create the fabric")?;
        let model = model::find(model).with_context(|| format!("there is no model {model}"))?;
        self.shape.read()?.build(&mut kernel.lock()?.topology(), model)?;
        Ok(kernel)
    }

    /// Refuses a running fabric that is not what the options ask for.
    fn check_fabric(&self, name: &str, kernel: &'static Kernel) -> Result<()> {
        let shape = self.shape.are_given().then(|| self.shape.read()).transpose()?;
        let machine = kernel.lock()?;
        let same_shape =
            shape.is_none_or(|shape| shape.fingerprint() == machine.fabric().network.fingerprint);
        ensure!(same_shape, "fabric {name} is running with another shape; to join it as it is, give none");
        let models: Vec<_> =
            machine.fabric().devices().map(|(_, device)| device.model().identity().name).collect();
        if let Some(wanted) = &self.emulate {
            let has_it = models.iter().any(|model| model.eq_ignore_ascii_case(wanted));
            ensure!(has_it, "fabric {name} is running with {}, not {wanted}", models.join(" and "));
        }
        let running = machine.fabric().settings;
        ensure!(
            self.settings(running) == running,
            "fabric {name} is running with another --kernel, --memlock, --cache-line, --read-ahead, --direct-wqe, --strict or --seed"
        );
        Ok(())
    }
}

/// The devices, ready for commands. An emulated fabric of our own lasts as long as this process.
pub struct Session {
    fabric: Option<Address>,
    /// Our own place on the fabric.
    pub kernel: Option<&'static Kernel>,
    /// Keeps a named fabric that we created alive.
    _link: Option<Link>,
    /// That of a private fabric.
    _socket_file: Option<SocketFile>,
    /// Libraries that commands reach through our descriptors.
    libraries: Vec<File>,
}

impl Session {
    /// On the machine's own devices, even if it has none.
    pub fn on_this_machine() -> Self {
        Self { fabric: None, kernel: None, _link: None, _socket_file: None, libraries: Vec::new() }
    }

    pub fn start(options: &Options) -> Result<Self> {
        let mut socket_file = None;
        let (fabric, kernel, link) = match (&options.fabric, &options.emulate) {
            (Some(name), _) => {
                let (kernel, link) = join_or_create(name, options)?;
                (Some(Address::named(name)), Some(kernel), link)
            }
            (None, Some(model)) => {
                let (address, kernel) = (Address::private()?, options.create_fabric(model)?);
                let mut listener = address.listen().context("cannot listen for the fabric's processes")?;
                socket_file = listener.file.take();
                spawn("ferroce-fabric", move || {
                    if let Err(error) = kernel.serve(&listener, Lifetime::Process) {
                        eprintln!("ferroce: the fabric takes no more processes: {error}");
                    }
                })?;
                (Some(address), Some(kernel), None)
            }
            (None, None) => {
                let mut entries =
                    std::fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten();
                let found = entries.any(|entry| entry.file_name().as_bytes().starts_with(b"uverbs"));
                ensure!(
                    found,
                    "this machine has no RDMA device; to run on an emulated one, add --emulate cx5"
                );
                (None, None, None)
            }
        };
        Ok(Self { fabric, kernel, _link: link, _socket_file: socket_file, libraries: Vec::new() })
    }

    /// A command that runs `program` on the session's devices.
    pub fn command(&mut self, provider: Provider, program: impl AsRef<OsStr>) -> Result<Command> {
        let (mut command, mut preloads) = (Command::new(program), Vec::new());
        // What the user preloads comes first, as sanitizers require.
        preloads.extend(std::env::var_os("LD_PRELOAD").filter(|list| !list.is_empty()));
        if let Some(address) = &self.fabric {
            command.env(ADDRESS_VARIABLE, &address.0);
            preloads.push(Library::find(EMULATOR)?.preloadable(&mut self.libraries)?);
        }
        if provider == Provider::Ferroce {
            command.env_remove(PROVIDER_VARIABLE);
            preloads.push(Library::find(PROVIDER)?.preloadable(&mut self.libraries)?);
        } else if provider == Provider::Stock {
            // ferroce may be the machine's provider, or preloaded already.
            command.env(PROVIDER_VARIABLE, "stock");
        }
        // AddressSanitizer refuses to start after a preloaded library, although ours pass on the calls that it takes.
        let mut sanitizer = std::ffi::OsString::from("verify_asan_link_order=0:");
        sanitizer.extend(std::env::var_os("ASAN_OPTIONS"));
        command.env("ASAN_OPTIONS", sanitizer);
        command.env("LD_PRELOAD", preloads.join(OsStr::new(":")));
        Ok(command)
    }
}

fn join_or_create(name: &str, options: &Options) -> Result<(&'static Kernel, Option<Link>)> {
    /// Another `ferroce run` may be creating the fabric just now, or its daemon may be leaving.
    const ATTEMPTS: u32 = 50;
    let (address, mut refusal) = (Address::named(name), Errno::CONNREFUSED);
    for _ in 0..ATTEMPTS {
        refusal = match Kernel::join(address.clone()) {
            Ok(kernel) => return options.check_fabric(name, kernel).map(|()| (kernel, None)),
            Err(refusal @ (Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE)) => refusal,
            Err(refusal) => bail!("{name}: {}", explain_refusal(refusal)),
        };
        let Some(model) = &options.emulate else {
            bail!("you have no fabric named {name}; to create it, add --emulate cx5")
        };
        match address.listen() {
            Ok(listener) => {
                let (link, kernel) = (address.connect()?, options.create_fabric(model)?);
                return crate::fabric_daemon::spawn(listener, kernel).map(|()| (kernel, Some(link)));
            }
            Err(Errno::ADDRINUSE) => {}
            Err(Errno::NOTSOCK) => bail!("{name} exists, and is not a fabric's socket"),
            Err(error) => bail!("cannot make the socket of fabric {name}: {error}"),
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    Err(anyhow!("{name}: {}", explain_refusal(refusal)))
}
