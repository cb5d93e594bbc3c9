//! The back ends, and the table by which libibverbs matches devices to them.

use std::ffi::c_void;
use std::ptr;

use ferroce_provider::Result;
use ferroce_provider::nic::hns::Hns;
use ferroce_provider::nic::mlx4::Mlx4;
use ferroce_provider::nic::mlx5::Mlx5;
use ferroce_provider::nic::rxe::Rxe;
use ferroce_provider::nic::{Driver, Nic};

use crate::device::{Opening, open};

/// Adding a NIC adds a line here.
pub static BACKENDS: &[Backend] =
    &[Backend::of::<Hns>(), Backend::of::<Mlx4>(), Backend::of::<Mlx5>(), Backend::of::<Rxe>()];

pub struct Backend {
    pub driver: Driver,
    /// Returns the new `verbs_context`.
    pub open: fn(Opening) -> Result<*mut c_void>,
}

impl Backend {
    const fn of<N: Nic>() -> Self {
        Self { driver: N::DRIVER, open: open::<N> }
    }
}

/// `struct verbs_match_ent`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Match {
    pub backend: Option<&'static Backend>,
    /// A pattern for the modalias, or a driver id.
    key: *const c_void,
    pci_vendor: u16,
    pci_device: u16,
    kind: MatchKind,
}

// SAFETY: the only pointer is to a string constant.
unsafe impl Sync for Match {}

#[repr(u8)]
#[derive(Clone, Copy)]
enum MatchKind {
    End,
    Pci,
    Modalias,
    DriverId,
}

/// Longer than it need be: the first unused entry ends it.
pub static MATCHES: [Match; 96] = {
    let end = Match { backend: None, key: ptr::null(), pci_vendor: 0, pci_device: 0, kind: MatchKind::End };
    let (mut table, mut used, mut backends) = ([end; 96], 0, BACKENDS);
    while let [backend, rest @ ..] = backends {
        let (driver, entry) = (&backend.driver, Match { backend: Some(backend), ..end });
        table[used] =
            Match { key: ptr::without_provenance(driver.id as usize), kind: MatchKind::DriverId, ..entry };
        used += 1;
        if let Some(pattern) = driver.name_pattern {
            table[used] = Match { key: pattern.as_ptr().cast(), kind: MatchKind::Modalias, ..entry };
            used += 1;
        }
        let mut devices = driver.pci_devices;
        while let [device, rest @ ..] = devices {
            table[used] =
                Match { pci_vendor: driver.pci_vendor, pci_device: *device, kind: MatchKind::Pci, ..entry };
            (used, devices) = (used + 1, rest);
        }
        backends = rest;
    }
    assert!(used < table.len());
    table
};
