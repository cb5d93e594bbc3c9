//! A worker: one process on one provider, which times what the coordinator asks for.

mod abnormal;
mod control;
mod fixture;
mod floor;
mod nic;
mod rounds;
mod stream;
mod traffic;

use crate::case::Condition;
use crate::protocol::{Command, Hello, Reply, Role};
use anyhow::{Context as _, Result, bail, ensure};
use ferroce_verbs::abi::IBV_QPT_RC;
use ferroce_verbs::{Context, QpSpec};
use floor::Floor;
use std::ffi::OsString;
use std::path::Path;
use std::time::Instant;

pub use fixture::Fixture;
pub use nic::NullNic;

/// What every case of a worker shares.
pub struct Worker {
    role: Role,
    device: Option<String>,
    /// Absent on a real NIC.
    null_nic: Option<NullNic>,
    /// Present if the role is a floor.
    floor: Option<Floor>,
    /// The cores of the timed thread and of its partner.
    cores: [usize; 2],
}

/// Marks an error as a missing feature, which leaves a case out instead of ending the run.
#[derive(Debug)]
struct Lacks(String);

impl std::fmt::Display for Lacks {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Lacks {}

/// Serves commands until standard input ends.
pub fn main(
    role: Role,
    device: Option<String>,
    emulated: bool,
    floor_library: Option<OsString>,
) -> Result<()> {
    let null_nic = emulated.then(NullNic::find).transpose()?;
    let floor = floor_library.map(|path| Floor::load(path, role == Role::SafeFloor)).transpose()?;
    let worker = Worker { role, device, null_nic, floor, cores: rounds::two_cores()? };
    rounds::pin(worker.cores[0])?;
    reply(&Reply::Hello(worker.hello()?))?;
    while let Some(command) = next_command()? {
        let outcome = match command {
            Command::Prepare(case) => {
                let serve = if case.condition == Condition::Normal { stream::serve } else { abnormal::serve };
                serve(&worker, &case).with_context(|| format!("in `{case}`"))
            }
            Command::PrepareControl(operation) => control::serve(&worker, operation),
            Command::Populate(object, count) => control::populate(&worker, object, count),
            other => bail!("{other:?} before anything was prepared"),
        };
        reply(&outcome.or_else(|error| error.downcast().map(|Lacks(reason)| Reply::Lacks(reason)))?)?;
    }
    Ok(())
}

impl Worker {
    fn open(&self) -> Result<Context> {
        Ok(Context::open_named(self.device.as_deref())?)
    }

    fn hello(&self) -> Result<Hello> {
        let start = Instant::now();
        ferroce_verbs::devices()?;
        let load_us = start.elapsed().as_secs_f64() * 1e6;
        let context = self.open()?;
        let (device, provider) = (context.name(), context.provider_path()?);
        // A baseline may have any name. It is the last library in LD_PRELOAD.
        let preloads = std::env::var("LD_PRELOAD").unwrap_or_default();
        let expected = match self.role {
            Role::Baseline => preloads.rsplit(':').next().is_some_and(|last| provider == Path::new(last)),
            role => context.is_ferroce() == (role == Role::Ferroce),
        };
        ensure!(
            expected,
            "{device} should be timed as {:?}, but {} drives it",
            self.role,
            provider.display()
        );

        let (pd, mut spec) = (context.alloc_pd()?, QpSpec::new(IBV_QPT_RC, &context.create_cq(1, None)?));
        let sizes: Vec<u32> = (1..=1024).collect();
        let max_inline = sizes.partition_point(|&size| {
            spec.cap.max_inline_data = size;
            pd.create_qp(&spec).is_ok_and(|qp| qp.cap.max_inline_data >= size)
        });
        // The file is libibverbs.so.1.ABI.RELEASE.
        let library = ferroce_verbs::library_path()?;
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        let rdma_core = name.splitn(5, '.').last().unwrap_or_default().to_owned();
        Ok(Hello { process: std::process::id() as i32, device, rdma_core, max_inline, load_us })
    }
}

fn next_command() -> Result<Option<Command>> {
    std::io::stdin().lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}

fn reply(reply: &Reply) -> Result<()> {
    use std::io::Write;
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(reply)?)?)
}
