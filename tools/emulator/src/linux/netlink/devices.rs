//! The commands of core/nldev.c, and the answers about devices and ports.

use ferroce_kernel_abi::netlink::*;
use ferroce_kernel_abi::rdma_cm::RDMA_USER_CM_ABI_VERSION;

use super::message::{Attributes, Request};
use super::resources;
use crate::fabric::{Linux, State};
use crate::linux::uverbs::port_attributes;
use crate::linux::{counters, sysfs};
use crate::{Errno, Machine, Result, require};

/// The device that a request names.
pub fn device_in(fabric: &State, request: &Request) -> Result<u8> {
    let wanted = request.number(RDMA_NLDEV_ATTR_DEV_INDEX)?;
    fabric.devices().map(|(index, _)| index).find(|&index| wanted == Some(index.into())).ok_or(Errno::INVAL)
}

/// The port that a request names, if it names one.
pub fn port_in(fabric: &State, device: u8, request: &Request) -> Result<Option<u8>> {
    let check =
        |number| u8::try_from(number).ok().filter(|&number| fabric.device(device).port(number).is_ok());
    request.number(RDMA_NLDEV_ATTR_PORT_INDEX)?.map(|number| check(number).ok_or(Errno::INVAL)).transpose()
}

/// The attributes with which every answer about a device starts.
pub fn handle(fabric: &State, device: u8) -> Attributes {
    Attributes::default()
        .with(RDMA_NLDEV_ATTR_DEV_INDEX, &u32::from(device))
        .with_text(RDMA_NLDEV_ATTR_DEV_NAME, fabric.device(device).name.as_str())
}

/// Runs a command, and gives the attributes of each message of its answer.
pub fn execute(machine: &Machine, command: u16, request: &Request, is_dump: bool) -> Result<Vec<Attributes>> {
    let fabric = machine.fabric();
    let devices = || match is_dump {
        true => Ok(Vec::from_iter(fabric.devices().map(|(index, _)| index))),
        false => device_in(fabric, request).map(|device| vec![device]),
    };
    let named_port = || {
        let device = device_in(fabric, request)?;
        Ok((device, port_in(fabric, device, request)?.ok_or(Errno::INVAL)?))
    };
    Ok(match (command, is_dump) {
        (RDMA_NLDEV_CMD_GET, _) => {
            devices()?.into_iter().map(|device| describe_device(fabric, device)).collect()
        }
        (RDMA_NLDEV_CMD_RES_GET, _) => {
            devices()?.into_iter().map(|device| resources::summary(machine, device)).collect()
        }
        (RDMA_NLDEV_CMD_PORT_GET, true) => {
            let device = device_in(fabric, request)?;
            (1..=fabric.device(device).port_count).map(|port| describe_port(fabric, (device, port))).collect()
        }
        (RDMA_NLDEV_CMD_PORT_GET, false) => vec![describe_port(fabric, named_port()?)],
        (RDMA_NLDEV_CMD_STAT_GET, false) if request.bytes(RDMA_NLDEV_ATTR_STAT_RES).is_none() => {
            vec![describe_counters(fabric, named_port()?)]
        }
        (RDMA_NLDEV_CMD_SYS_GET, false) => vec![describe_system(fabric)],
        (RDMA_NLDEV_CMD_GET_CHARDEV, false) => vec![describe_device_node(fabric, request)?],
        // As for a user without CAP_NET_ADMIN.
        (
            RDMA_NLDEV_CMD_SET
            | RDMA_NLDEV_CMD_NEWLINK
            | RDMA_NLDEV_CMD_DELLINK
            | RDMA_NLDEV_CMD_SYS_SET
            | RDMA_NLDEV_CMD_STAT_SET
            | RDMA_NLDEV_CMD_STAT_DEL,
            _,
        ) => return Err(Errno::PERM),
        _ => resources::execute(machine, command, request, is_dump)?,
    })
}

fn describe_device(fabric: &State, index: u8) -> Attributes {
    let device = fabric.device(index);
    let guid = u64::from_be_bytes(device.guid);
    handle(fabric, index)
        .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(device.port_count))
        .with(RDMA_NLDEV_ATTR_CAP_FLAGS, &device.model().attributes().device_cap_flags_ex)
        .with_text(RDMA_NLDEV_ATTR_FW_VERSION, &sysfs::firmware_version(device))
        .with(RDMA_NLDEV_ATTR_NODE_GUID, &guid)
        .with(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, &guid)
        .with(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, &RDMA_NODE_IB_CA)
        .with(RDMA_NLDEV_ATTR_DEV_DIM, &0u8)
        .with_text(RDMA_NLDEV_ATTR_DEV_PROTOCOL, if device.ports[0].infiniband { "ib" } else { "roce" })
}

fn describe_port(fabric: &State, (device, number): (u8, u8)) -> Attributes {
    let port = fabric.port_at((device, number));
    let state = port_attributes(fabric.device(device), port);
    let answer = handle(fabric, device)
        .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(number))
        .with(RDMA_NLDEV_ATTR_PORT_STATE, &state.state)
        .with(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, &state.phys_state);
    if port.infiniband {
        let subnet_prefix = (u128::from_be_bytes(port.gids[0].address) >> 64) as u64;
        return answer
            .with(RDMA_NLDEV_ATTR_CAP_FLAGS, &u64::from(state.port_cap_flags))
            .with(RDMA_NLDEV_ATTR_SUBNET_PREFIX, &subnet_prefix)
            .with(RDMA_NLDEV_ATTR_LID, &u32::from(state.lid))
            .with(RDMA_NLDEV_ATTR_SM_LID, &u32::from(state.sm_lid))
            .with(RDMA_NLDEV_ATTR_LMC, &state.lmc);
    }
    match fabric.network.iter().find(|(_, netdev)| (netdev.device, netdev.port) == (device, number)) {
        Some((_, netdev)) => answer
            .with(RDMA_NLDEV_ATTR_NDEV_INDEX, &netdev.index)
            .with_text(RDMA_NLDEV_ATTR_NDEV_NAME, netdev.name.as_str()),
        None => answer,
    }
}

fn describe_counters(fabric: &State, (device, port): (u8, u8)) -> Attributes {
    let counters = counters::of_driver(fabric.device(device), fabric.port_at((device, port)));
    let entries = counters.into_iter().map(|(name, value)| {
        Attributes::default()
            .with_text(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, name)
            .with(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, &value)
    });
    handle(fabric, device)
        .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(port))
        .with_table((RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY), entries)
}

fn describe_system(fabric: &State) -> Attributes {
    const SHARED_BY_NAMESPACES: u8 = 1;
    // Linux has said since 5.13 that it copies pinned pages at a fork.
    let copies_on_fork = (fabric.settings.linux > Linux::V5_10).then_some(1u8);
    Attributes::default()
        .with(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, &SHARED_BY_NAMESPACES)
        .with_optional(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, copies_on_fork)
}

fn describe_device_node(fabric: &State, request: &Request) -> Result<Attributes> {
    let client = request.bytes(RDMA_NLDEV_ATTR_CHARDEV_TYPE).ok_or(Errno::INVAL)?;
    let device = request.bytes(RDMA_NLDEV_ATTR_DEV_INDEX).map(|_| device_in(fabric, request)).transpose()?;
    require(device.is_some() || request.bytes(RDMA_NLDEV_ATTR_PORT_INDEX).is_none(), Errno::INVAL)?;
    let (number, abi, name, driver) = match (client.strip_suffix(b"\0").unwrap_or(client), device) {
        (b"rdma_cm", None) => (sysfs::RDMA_CM_NUMBER, RDMA_USER_CM_ABI_VERSION, "rdma_cm".into(), None),
        (b"uverbs", Some(device)) => {
            let identity = fabric.device(device).model().identity();
            (
                sysfs::uverbs_number(device),
                identity.abi_version,
                sysfs::uverbs_name(device),
                Some(identity.driver_id),
            )
        }
        _ => return Err(Errno::OPNOTSUPP),
    };
    // For numbers this small, the kernel's `huge_encode_dev` and the C library's `makedev` agree.
    Ok(Attributes::default()
        .with_optional(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, driver)
        .with(RDMA_NLDEV_ATTR_CHARDEV, &number)
        .with(RDMA_NLDEV_ATTR_CHARDEV_ABI, &u64::from(abi))
        .with_text(RDMA_NLDEV_ATTR_CHARDEV_NAME, &name))
}
