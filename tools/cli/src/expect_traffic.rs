//! `ferroce run --expect-traffic`.

use ferroce_emulator::Kernel;
use ferroce_emulator::fabric::Counter;

/// A run in which the fabric has to carry data.
pub struct ExpectedTraffic {
    kernel: &'static Kernel,
    carried_before: u64,
}

/// The bytes that all ports have carried, including those of devices that were removed since.
fn carried(kernel: &'static Kernel) -> ferroce_emulator::Result<u64> {
    let machine = kernel.lock()?;
    let ports = machine.fabric().devices.iter().flat_map(|device| &device.ports[..device.port_count.into()]);
    Ok(ports.map(|port| port.counter(Counter::CarriedBytes)).sum())
}

impl ExpectedTraffic {
    pub fn begin(kernel: &'static Kernel) -> anyhow::Result<Self> {
        Ok(Self { kernel, carried_before: carried(kernel)? })
    }

    /// Whether any process of the fabric has moved a byte since the start. If none has, it says so.
    pub fn has_come(self) -> bool {
        let has_come = carried(self.kernel).is_ok_and(|carried| carried > self.carried_before);
        if !has_come {
            eprintln!(
                "ferroce: the run fails: --expect-traffic, but no byte went over RDMA. The command may have fallen \
                 back to TCP or shared memory."
            );
        }
        has_come
    }
}
