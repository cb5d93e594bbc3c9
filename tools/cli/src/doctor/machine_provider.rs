//! Checks whether `ferroce provider enable` has taken effect.

use std::{env, fs};

use super::findings::{Finding, Severity};
use super::library::{entries, file_name};
use super::survey::Survey;

/// How the names of RDMA tools start. Reading every program on the machine would take too long.
const RDMA_TOOLS: [&str; 7] = ["ib_", "raw_ethernet_", "ucx_", "fi_", "spdk_", "dpdk-", "qperf"];
/// A program that links one of these has it register before libibverbs reads any `.driver` file.
const STOCK_LIBRARIES: [&str; 3] = ["libmlx5.so.1", "libmlx4.so.1", "libhns.so.1"];

fn tools_that_link_a_stock_provider() -> Vec<String> {
    let programs =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).flat_map(entries).collect::<Vec<_>>();
    let mut names: Vec<_> = programs
        .iter()
        .filter(|path| RDMA_TOOLS.iter().any(|start| file_name(path).starts_with(start)))
        .filter(|path| {
            let contents = fs::read(path).unwrap_or_default();
            STOCK_LIBRARIES
                .iter()
                .any(|library| memchr::memmem::find(&contents, library.as_bytes()).is_some())
        })
        .map(|path| file_name(path))
        .collect();
    names.sort();
    names.dedup();
    names
}

pub fn findings(survey: &Survey) -> Vec<Finding> {
    let Some(ours) = survey.drivers.iter().find(|driver| driver.is_ferroce()) else { return Vec::new() };
    let mut findings = Vec::new();
    for device in &survey.devices {
        let (usual, preloaded) = (&device.provider, &device.provider_under_ferroce_run);
        let Some(taker) = usual.name.as_ref().filter(|_| !usual.is_ferroce()) else { continue };
        let cause = match &ours.fault {
            Some(fault) => fault,
            None if preloaded.is_ferroce() => "that one is loaded first, or FERROCE_PROVIDER says `stock`",
            None if preloaded.ferroce_stands_aside() => &preloaded.why,
            None => continue,
        };
        findings.push(Finding {
            severity: Severity::Warning,
            what: format!(
                "ferroce is enabled for this machine, but {taker} serves {}: {cause}.",
                device.name
            ),
            remedy: "As root, run `ferroce provider enable` again, with a ferroce that supports this libibverbs and \
                     this kernel; or `ferroce provider disable`."
                .into(),
        });
    }
    if survey.devices.iter().any(|device| device.provider.is_ferroce()) {
        let tools = tools_that_link_a_stock_provider();
        let found = if tools.is_empty() { String::new() } else { format!(" Here: {}.", tools.join(", ")) };
        findings.push(Finding {
            severity: Severity::Note,
            what: format!(
                "ferroce is this machine's provider. Programs that load libmlx5, libmlx4 or libhns themselves, as \
                 perftest, UCX and NCCL do, keep that library for its cards.{found}"
            ),
            remedy: "Start those with `ferroce run -- CMD`.".into(),
        });
    }
    findings
}
