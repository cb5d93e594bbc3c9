//! What is at each path of the emulated trees.

use std::path::Path;

use ferroce_kernel_abi::rdma_cm::RDMA_USER_CM_ABI_VERSION;
use ferroce_kernel_abi::uverbs::IB_USER_VERBS_ABI_VERSION;

use super::pci::{self, ROOT_BRIDGE};
use crate::fabric::{Device, GidKind, Port, State};
use crate::linux::counters;
use crate::linux::uverbs::port_attributes;
use crate::{Errno, Result};

/// rdma_cm is a miscellaneous device, whose minor number Linux picks.
pub const RDMA_CM_NUMBER: libc::dev_t = libc::makedev(10, 122);

pub enum Node {
    Directory(Vec<String>),
    /// An attribute's text, or the error that reading it gives.
    Attribute(Result<String>),
    Link(String),
    /// The device node of the device with this index.
    Uverbs(u8),
    RdmaCm,
}

pub fn text(value: impl ToString) -> Option<Node> {
    Some(Node::Attribute(Ok(value.to_string())))
}

pub fn directory(names: impl IntoIterator<Item: ToString>) -> Option<Node> {
    Some(Node::Directory(names.into_iter().map(|name| name.to_string()).collect()))
}

pub fn link(target: impl ToString) -> Option<Node> {
    Some(Node::Link(target.to_string()))
}

/// Groups of four hexadecimal digits, as sysfs shows a GUID or a GID.
fn hex_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

/// The `dev` attribute.
fn device_number(number: libc::dev_t) -> Option<Node> {
    text(format!("{}:{}", libc::major(number), libc::minor(number)))
}

/// From `IB_UVERBS_MAJOR` and `IB_UVERBS_BASE_MINOR` in core/uverbs_main.c.
pub fn uverbs_number(device: u8) -> libc::dev_t {
    libc::makedev(231, 192 + u32::from(device))
}

pub fn uverbs_name(device: u8) -> String {
    format!("uverbs{device}")
}

pub fn firmware_version(device: &Device) -> String {
    let version = device.model().attributes().base.fw_ver;
    format!("{}.{}.{}", version >> 32, version >> 16 & 0xffff, version & 0xffff)
}

/// The names in an absolute path. One that is not UTF-8 is nothing of ours.
fn names_in(path: &Path) -> Vec<&str> {
    path.iter().skip(1).map(|name| name.to_str().unwrap_or("?")).collect()
}

/// Whether an absolute path without `..` is in a tree that the emulator replaces.
pub fn covers(path: &Path) -> bool {
    match names_in(path)[..] {
        ["dev", "infiniband", ..]
        | ["sys", "class", "infiniband" | "infiniband_verbs", ..]
        | ["sys", "class", "misc", "rdma_cm", ..]
        | ["sys", "devices", ROOT_BRIDGE, ..] => true,
        ["sys", "bus", "pci", "devices", address, ..] => address.starts_with(pci::BUS),
        _ => false,
    }
}

/// What is at an absolute path that has no link on the way.
pub fn find(fabric: &State, path: &Path) -> Option<Node> {
    let all = |name_of: fn(u8) -> String| fabric.devices().map(move |(index, _)| name_of(index));
    let by =
        |name_of: fn(u8) -> String, name: &str| fabric.devices().find(|&(index, _)| name_of(index) == name);
    match names_in(path)[..] {
        ["dev", "infiniband"] => directory(all(uverbs_name).chain(["rdma_cm".into()])),
        ["dev", "infiniband", "rdma_cm"] => Some(Node::RdmaCm),
        ["dev", "infiniband", name] => Some(Node::Uverbs(by(uverbs_name, name)?.0)),
        ["sys", "bus", "pci", "devices", name] => {
            link(format!("../../../{}", pci::location(by(pci::address, name)?.0)))
        }
        ["sys", "class", "infiniband"] => directory(fabric.devices().map(|(_, device)| device.name.as_str())),
        ["sys", "class", "infiniband", name] => {
            let (index, _) = fabric.devices().find(|(_, device)| device.name.as_str() == name)?;
            link(format!("../../{}/infiniband/{name}", pci::location(index)))
        }
        ["sys", "class", "infiniband_verbs"] => directory(all(uverbs_name).chain(["abi_version".into()])),
        ["sys", "class", "infiniband_verbs", "abi_version"] => text(IB_USER_VERBS_ABI_VERSION),
        ["sys", "class", "infiniband_verbs", name] => {
            link(format!("../../{}/infiniband_verbs/{name}", pci::location(by(uverbs_name, name)?.0)))
        }
        ["sys", "class", "misc", "rdma_cm"] => directory(["abi_version", "dev"]),
        ["sys", "class", "misc", "rdma_cm", "abi_version"] => text(RDMA_USER_CM_ABI_VERSION),
        ["sys", "class", "misc", "rdma_cm", "dev"] => device_number(RDMA_CM_NUMBER),
        ["sys", "devices", ROOT_BRIDGE] => directory(all(pci::address)),
        ["sys", "devices", ROOT_BRIDGE, name, ref rest @ ..] => {
            let (index, device) = by(pci::address, name)?;
            pci::find_in_function(fabric, index, device, rest)
        }
        _ => None,
    }
}

/// The `device` link of a class device.
fn link_to_function(device: u8) -> Option<Node> {
    link(format!("../../../{}", pci::address(device)))
}

pub fn find_in_uverbs(index: u8, device: &Device, path: &[&str]) -> Option<Node> {
    match *path {
        [] => directory(["abi_version", "dev", "device", "ibdev", "subsystem"]),
        ["abi_version"] => text(device.model().identity().abi_version),
        ["dev"] => device_number(uverbs_number(index)),
        ["device"] => link_to_function(index),
        ["ibdev"] => text(device.name.as_str()),
        ["subsystem"] => link("../../../../../class/infiniband_verbs"),
        _ => None,
    }
}

pub fn find_in_device(index: u8, device: &Device, path: &[&str]) -> Option<Node> {
    let identity = device.model().identity();
    match *path {
        [] => directory(
            "board_id device fw_ver hca_type hw_rev node_desc node_guid node_type ports subsystem sys_image_guid"
                .split(' '),
        ),
        ["board_id"] => text(format!("FERROCE_EMULATED_{}", identity.name.to_uppercase())),
        ["device"] => link_to_function(index),
        ["fw_ver"] => text(firmware_version(device)),
        ["hca_type"] => text(identity.hca_type),
        ["hw_rev"] => text(format!("{:#x}", device.model().attributes().base.hw_ver)),
        ["node_desc"] => text(format!("emulated {}", device.name.as_str())),
        ["node_guid" | "sys_image_guid"] => text(hex_groups(&device.guid)),
        ["node_type"] => text("1: CA"),
        ["ports"] => directory(1..=device.port_count),
        ["ports", number, ref rest @ ..] => {
            find_in_port(device, device.port(number.parse().ok()?).ok()?, rest)
        }
        ["subsystem"] => link("../../../../../class/infiniband"),
        _ => None,
    }
}

fn find_in_counters(counters: Vec<(&str, u64)>, path: &[&str]) -> Option<Node> {
    match *path {
        [] => directory(counters.iter().map(|counter| counter.0)),
        [name] => text(counters.iter().find(|counter| counter.0 == name)?.1),
        _ => None,
    }
}

fn find_in_port(device: &Device, port: &Port, path: &[&str]) -> Option<Node> {
    let attributes = port_attributes(device, port);
    let gids = &port.gids[..device.gid_count(port)];
    let gid = |index: &str| gids.get(index.parse::<usize>().ok()?);
    let attribute = |value: Option<&str>| Some(Node::Attribute(value.map(String::from).ok_or(Errno::INVAL)));
    match *path {
        [] => directory(
            "cap_mask counters gid_attrs gids hw_counters lid lid_mask_count link_layer phys_state \
             pkeys rate sm_lid sm_sl state"
                .split(' '),
        ),
        ["cap_mask"] => text(format!("{:#010x}", attributes.port_cap_flags)),
        ["counters", ref rest @ ..] => find_in_counters(counters::standard(port), rest),
        ["gid_attrs"] => directory(["ndevs", "types"]),
        ["gids"] | ["gid_attrs", "ndevs" | "types"] => directory(0..gids.len()),
        ["gids", index] => text(hex_groups(&gid(index)?.address)),
        ["gid_attrs", "ndevs", index] => {
            attribute(Some(gid(index)?.netdev.as_str()).filter(|name| !name.is_empty()))
        }
        ["gid_attrs", "types", index] => attribute(match gid(index)?.kind {
            GidKind::Empty => None,
            GidKind::InfiniBand | GidKind::RoceV1 => Some("IB/RoCE v1"),
            GidKind::RoceV2 => Some("RoCE v2"),
        }),
        ["hw_counters", ref rest @ ..] => find_in_counters(counters::of_driver(device, port), rest),
        ["lid"] => text(format!("{:#x}", attributes.lid)),
        ["lid_mask_count" | "sm_sl"] => text(0),
        ["link_layer"] => text(if port.infiniband { "InfiniBand" } else { "Ethernet" }),
        ["phys_state"] => text(if port.up { "5: LinkUp" } else { "3: Disabled" }),
        ["pkeys"] => directory(0..attributes.pkey_tbl_len),
        ["pkeys", index] => {
            match index.parse::<u16>().ok().filter(|&index| index < attributes.pkey_tbl_len)? {
                0 => text("0xffff"),
                _ => text("0x0000"),
            }
        }
        ["rate"] => text(device.model().identity().rate.text),
        ["sm_lid"] => text(format!("{:#x}", attributes.sm_lid)),
        ["state"] => text(if port.up { "4: ACTIVE" } else { "1: DOWN" }),
        _ => None,
    }
}
