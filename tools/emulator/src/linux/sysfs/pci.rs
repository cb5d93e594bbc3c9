//! The PCI function of each device, with the RDMA class devices below it.

use super::tree::{Node, directory, find_in_device, find_in_uverbs, link, text, uverbs_name};
use crate::fabric::{Device, State};
use crate::read_text;

/// The devices have a PCI domain of their own, which keeps their addresses apart from the machine's.
pub const BUS: &str = "fe00:00";
/// That bus's directory in `/sys/devices`.
pub const ROOT_BRIDGE: &str = "pcife00:00";

/// The function's address, as `lspci -D` would show it.
pub fn address(device: u8) -> String {
    format!("{BUS}:{:02x}.0", device + 1)
}

/// The function's directory, relative to `/sys`.
pub fn location(device: u8) -> String {
    format!("devices/{ROOT_BRIDGE}/{}", address(device))
}

/// A file of the machine's first NUMA node, which every device is on.
fn of_first_node(name: &str) -> Option<String> {
    let text = read_text(&format!("/sys/devices/system/node/node0/{name}"));
    (!text.is_empty()).then(|| text.trim_end().into())
}

fn cpu_count() -> usize {
    let highest = read_text("/sys/devices/system/cpu/possible");
    highest.trim_end().rsplit(['-', ',']).next().and_then(|last| last.parse().ok()).unwrap_or(0) + 1
}

/// The first `count` CPUs, as words of 32 bits from the highest down.
fn cpu_mask(count: usize) -> String {
    let word = |index: usize| format!("{:08x}", u32::MAX >> (32 - (count - 32 * index).min(32)));
    Vec::from_iter((0..count.div_ceil(32)).rev().map(word)).join(",")
}

pub fn find_in_function(fabric: &State, index: u8, device: &Device, path: &[&str]) -> Option<Node> {
    let (vendor, part) = device.model().identity().pci;
    let own = || fabric.network.iter().filter(|(_, netdev)| netdev.port != 0 && netdev.device == index);
    // An Ethernet controller, or an InfiniBand one.
    let subclass = if device.ports[0].infiniband { 7 } else { 0 };
    let modalias = || format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc{subclass:02X}i00");
    match *path {
        [] => directory(
            "class current_link_speed current_link_width device infiniband infiniband_verbs local_cpulist local_cpus \
             max_link_speed max_link_width modalias net numa_node revision subsystem subsystem_device \
             subsystem_vendor uevent vendor"
                .split(' '),
        ),
        ["class"] => text(format!("0x02{subclass:02x}00")),
        ["current_link_speed" | "max_link_speed"] => text("8.0 GT/s PCIe"),
        ["current_link_width" | "max_link_width"] => text(16),
        ["device"] => text(format!("{part:#06x}")),
        ["infiniband"] => directory([device.name.as_str()]),
        ["infiniband", name, ref rest @ ..] if name == device.name.as_str() => find_in_device(index, device, rest),
        ["infiniband_verbs"] => directory([uverbs_name(index)]),
        ["infiniband_verbs", name, ref rest @ ..] if name == uverbs_name(index) => find_in_uverbs(index, device, rest),
        ["local_cpulist"] => text(of_first_node("cpulist").unwrap_or_else(|| format!("0-{}", cpu_count() - 1))),
        ["local_cpus"] => text(of_first_node("cpumap").unwrap_or_else(|| cpu_mask(cpu_count()))),
        ["modalias"] => text(modalias()),
        ["net"] => directory(own().map(|(_, netdev)| netdev.name.as_str())),
        ["net", name, ref rest @ ..] => {
            let (_, netdev) = own().find(|(_, netdev)| netdev.name.as_str() == name)?;
            match *rest {
                [] => directory(["dev_port", "ifindex", "mtu"]),
                ["dev_port"] => text(netdev.port - 1),
                ["ifindex"] => text(netdev.index),
                ["mtu"] => text(netdev.mtu),
                _ => None,
            }
        }
        ["numa_node"] => text(if of_first_node("cpulist").is_some() { 0 } else { -1 }),
        ["revision"] => text(format!("{:#04x}", device.model().attributes().base.hw_ver & 0xff)),
        ["subsystem"] => link("../../../bus/pci"),
        ["subsystem_device"] => text("0x0000"),
        ["subsystem_vendor" | "vendor"] => text(format!("{vendor:#06x}")),
        ["uevent"] => text(format!(
            "PCI_CLASS=2{subclass:02X}00\nPCI_ID={vendor:04X}:{part:04X}\nPCI_SUBSYS_ID={vendor:04X}:0000\n\
             PCI_SLOT_NAME={}\nMODALIAS={}",
            address(index),
            modalias()
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_has_a_bit_for_each_cpu() {
        assert_eq!([2, 32, 36].map(super::cpu_mask), ["00000003", "ffffffff", "0000000f,ffffffff"]);
    }
}
