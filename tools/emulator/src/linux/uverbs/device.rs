//! Commands on the device as a whole (core/uverbs_cmd.c, core/uverbs_std_types_device.c).

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use zerocopy::IntoBytes;

use super::Call;
use crate::fabric::{Device, Gid, GidKind, Port};
use crate::linux::driver::Driver;
use crate::linux::events::EventFile;
use crate::{Errno, Result, require};

pub(super) const COMPLETION_VECTORS: u32 = 8;

fn open_async_events(call: &mut Call) -> Result<RawFd> {
    let (file, descriptor) = EventFile::open(false)?;
    call.machine.host.local.listeners.add_device(call.device, &file);
    call.objects.async_events.get_or_insert(file);
    Ok(descriptor)
}

pub(super) fn get_context(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let async_fd = open_async_events(call)? as u32;
    call.arguments.respond(ib_uverbs_get_context_resp {
        async_fd,
        num_comp_vectors: COMPLETION_VECTORS,
        driver_data: [],
    })
}

/// The outputs that the `GET_CONTEXT` and `QUERY_CONTEXT` methods have in common, under the same ids.
pub(super) fn describe_context(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let support = u64::from(IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
    call.arguments.put(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &COMPLETION_VECTORS);
    call.arguments.put(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support);
    Ok(())
}

pub(super) fn query_context(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    driver.query_context(call)?;
    describe_context(call, driver)
}

pub(super) fn alloc_async_events(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let descriptor = open_async_events(call)?;
    call.arguments.put_created(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, descriptor);
    Ok(())
}

pub(super) fn list_handles(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let room = call.arguments.capacity(UVERBS_ATTR_INFO_HANDLES_LIST);
    require(room > 0 && room.is_multiple_of(4), Errno::INVAL)?;
    let handles = call.objects.handles(call.arguments.constant(UVERBS_ATTR_INFO_OBJECT_ID)?);
    require(handles.len() <= room / 4, Errno::NOSPC)?;
    call.arguments.put(UVERBS_ATTR_INFO_HANDLES_LIST, &handles[..]);
    call.arguments.put(UVERBS_ATTR_INFO_TOTAL_HANDLES, &(handles.len() as u32));
    Ok(())
}

fn attributes(device: &Device, driver: &dyn Driver) -> ib_uverbs_ex_query_device_resp {
    let mut attributes = device.model().attributes();
    driver.describe_device(&mut attributes);
    let base = &mut attributes.base;
    (base.node_guid, base.sys_image_guid) =
        (u64::from_ne_bytes(device.guid), u64::from_ne_bytes(device.guid));
    base.device_cap_flags = attributes.device_cap_flags_ex as u32;
    base.phys_port_cnt = device.port_count;
    attributes
}

pub(super) fn query(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    call.arguments.request::<ib_uverbs_query_device>()?;
    call.arguments.respond(attributes(call.nic(), driver).base)
}

pub(super) fn query_extended(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let request: ib_uverbs_ex_query_device = call.arguments.request()?;
    require(request.comp_mask == 0 && request.reserved == 0, Errno::INVAL)?;
    driver.query_device(call)?;
    let response_length = call.arguments.response_length::<ib_uverbs_ex_query_device_resp>();
    call.arguments
        .respond(ib_uverbs_ex_query_device_resp { response_length, ..attributes(call.nic(), driver) })
}

/// What `ibv_query_port` says of a port.
pub fn port_attributes(device: &Device, port: &Port) -> ib_uverbs_query_port_resp {
    const PORT_DOWN: u8 = 1;
    const PORT_ACTIVE: u8 = 4;
    const PHYSICALLY_DISABLED: u8 = 3;
    const PHYSICALLY_UP: u8 = 5;
    let identity = device.model().identity();
    let common = ib_uverbs_query_port_resp {
        max_msg_sz: identity.max_message,
        gid_tbl_len: device.gid_count(port) as u32,
        state: if port.up { PORT_ACTIVE } else { PORT_DOWN },
        phys_state: if port.up { PHYSICALLY_UP } else { PHYSICALLY_DISABLED },
        max_mtu: 5,
        active_mtu: port.mtu,
        active_width: identity.rate.width,
        active_speed: identity.rate.speed,
        flags: if port.grh_required || !port.infiniband { IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
        ..Default::default()
    };
    if port.infiniband {
        let port_cap_flags = IB_UVERBS_PCF_CM_SUP | IB_UVERBS_PCF_SYS_IMAGE_GUID_SUP;
        let (lid, link_layer) = (port.lid, 1);
        ib_uverbs_query_port_resp {
            port_cap_flags,
            pkey_tbl_len: 128,
            lid,
            sm_lid: 1,
            max_vl_num: 3,
            link_layer,
            ..common
        }
    } else {
        let port_cap_flags = IB_UVERBS_PCF_CM_SUP | IB_UVERBS_PCF_IP_BASED_GIDS;
        ib_uverbs_query_port_resp { port_cap_flags, pkey_tbl_len: 1, link_layer: 2, ..common }
    }
}

pub(super) fn query_port(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let number = call.arguments.request::<ib_uverbs_query_port>()?.port_num;
    call.arguments.respond(port_attributes(call.nic(), call.nic().port(number)?))
}

pub(super) fn query_port_method(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let port = call.nic().port(call.arguments.constant(UVERBS_ATTR_QUERY_PORT_PORT_NUM)?)?;
    let legacy_resp = port_attributes(call.nic(), port);
    let active_speed_ex =
        if call.linux() >= crate::fabric::Linux::V6_12 { legacy_resp.active_speed.into() } else { 0 };
    let response = ib_uverbs_query_port_resp_ex { legacy_resp, active_speed_ex, ..Default::default() };
    call.arguments.put_padded(UVERBS_ATTR_QUERY_PORT_RESP, &response);
    Ok(())
}

fn gid_entry(port: u8, index: u32, gid: &Gid) -> Option<ib_uverbs_gid_entry> {
    let gid_type = match gid.kind {
        GidKind::Empty => return None,
        GidKind::InfiniBand => IB_UVERBS_GID_TYPE_IB,
        GidKind::RoceV1 => IB_UVERBS_GID_TYPE_ROCE_V1,
        GidKind::RoceV2 => IB_UVERBS_GID_TYPE_ROCE_V2,
    };
    let (netdev_ifindex, gid) = (gid.ifindex, zerocopy::transmute!(gid.address));
    Some(ib_uverbs_gid_entry { gid, gid_index: index, port_num: port.into(), gid_type, netdev_ifindex })
}

pub(super) fn query_gid_entry(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    call.arguments.flags(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0)?;
    let number = call.arguments.constant(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?;
    let index: u32 = call.arguments.constant(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
    let port = call.nic().port(number)?;
    let gid = port.gids[..call.nic().gid_count(port)].get(index as usize).ok_or(Errno::INVAL)?;
    let entry = gid_entry(number, index, gid).ok_or(Errno::NODATA)?;
    call.arguments.put_padded(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry);
    Ok(())
}

pub(super) fn query_gid_table(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    call.arguments.flags(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS, 0)?;
    let size: usize = call.arguments.constant(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)?;
    let room = call.arguments.capacity(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    require(size > 0 && room > 0 && room.is_multiple_of(size), Errno::INVAL)?;
    let mut table = Vec::<u8>::new();
    for (number, port) in (1..=call.nic().port_count).zip(&call.nic().ports) {
        for entry in (0..).zip(&port.gids).filter_map(|(index, gid)| gid_entry(number, index, gid)) {
            // `rdma_query_gid_table` in core/cache.c.
            require(table.len() < room, Errno::INVAL)?;
            table.extend(entry.as_bytes().iter().chain(std::iter::repeat(&0)).take(size));
        }
    }
    call.arguments.put(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &table[..]);
    call.arguments.put(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &((table.len() / size) as u64));
    Ok(())
}
