//! The commands that librdmacm writes to a channel (core/ucma.c).
//!
//! `AF_IB` addresses are not emulated. librdmacm finds that out by trying to bind one, and then keeps
//! to the commands that carry IP addresses.

use std::mem::offset_of;

use ferroce_kernel_abi::rdma_cm::*;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::connection::{first_psn, reason};
use super::{ChannelFile, ConnectionManager};
use crate::fabric::Event;
use crate::fabric::cm::{IbCmState, Id, RdmaCmState, SocketAddress, qp_type};
use crate::linux::descriptors;
use crate::linux::memory::ProcessMemory;
use crate::{Errno, Result, require};

/// A command in the program's memory.
struct Call {
    header: rdma_ucm_cmd_hdr,
    body: u64,
    memory: ProcessMemory,
}

impl Call {
    /// The arguments, with zeros for the fields that an older librdmacm does not have.
    fn arguments<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let mut arguments = T::new_zeroed();
        let length = size_of::<T>().min(self.header.in_.into());
        self.memory.read(self.body, &mut arguments.as_mut_bytes()[..length]).map(|()| arguments)
    }

    fn needs_room(&self, bytes: usize) -> Result<()> {
        require(usize::from(self.header.out) >= bytes, Errno::NOSPC)
    }

    fn respond(&self, address: u64, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        let response = &response.as_bytes()[..size_of_val(response).min(self.header.out.into())];
        // SAFETY: only `execute` makes a `Call`, and `address` is the response buffer that its caller vouches for.
        unsafe { self.memory.write(address, response) }
    }
}

impl ChannelFile {
    /// # Safety
    /// The command must name a response buffer that may be written.
    pub(super) unsafe fn execute(&self, buffer: u64, length: usize) -> Result<()> {
        const HEADER: usize = size_of::<rdma_ucm_cmd_hdr>();
        require(length >= HEADER, Errno::INVAL)?;
        let memory = self.lock()?.user_memory()?;
        let call = Call { header: memory.get(buffer)?, body: buffer + HEADER as u64, memory };
        require(HEADER + usize::from(call.header.in_) <= length, Errno::INVAL)?;
        match call.header.cmd {
            RDMA_USER_CM_CMD_GET_EVENT => {
                call.needs_room(offset_of!(rdma_ucm_event_resp, reserved))?;
                let rdma_ucm_get_event { response } = call.arguments()?;
                self.read_event(|event| call.respond(response, event))
            }
            RDMA_USER_CM_CMD_MIGRATE_ID => {
                let rdma_ucm_migrate_id { response, id, fd } = call.arguments()?;
                let old = descriptors::get_as::<Self>(fd as i32).ok_or(Errno::INVAL)?;
                let mut locked = old.lock()?;
                let mut manager = locked.cm();
                let id = old.find(&manager, id)?;
                call.respond(
                    response,
                    &rdma_ucm_migrate_resp { events_reported: manager.migrate(id, self.number) },
                )
            }
            RDMA_USER_CM_CMD_DESTROY_ID => {
                self.await_event_thread(call.arguments::<rdma_ucm_destroy_id>()?.id)?;
                self.execute_locked(&mut self.lock()?.cm(), &call)
            }
            _ => self.execute_locked(&mut self.lock()?.cm(), &call),
        }
    }

    /// Checks that an id is on this channel.
    fn owned(&self, manager: &ConnectionManager, id: u32) -> Result<u32> {
        let owner = manager.fabric.cm.ids.owner(id).ok_or(Errno::NOENT)?;
        require(owner == manager.host.me && manager.fabric.cm.ids[id].channel == self.number, Errno::INVAL)
            .map(|()| id)
    }

    /// Checks that an id is on this channel, and that its device has not been removed.
    fn find(&self, manager: &ConnectionManager, id: u32) -> Result<u32> {
        require(
            manager.fabric.cm.ids[self.owned(manager, id)?].state != RdmaCmState::DeviceRemoval,
            Errno::NXIO,
        )
        .map(|()| id)
    }

    /// Checks that an id is on this channel, and is bound to a device that is still there.
    fn find_bound(&self, manager: &ConnectionManager, id: u32) -> Result<u32> {
        require(manager.fabric.cm.ids[self.find(manager, id)?].bound_port().is_some(), Errno::INVAL)
            .map(|()| id)
    }

    fn execute_locked(&self, manager: &mut ConnectionManager, call: &Call) -> Result<()> {
        match call.header.cmd {
            RDMA_USER_CM_CMD_CREATE_ID => self.create_id(manager, call),
            RDMA_USER_CM_CMD_DESTROY_ID => {
                call.needs_room(size_of::<rdma_ucm_destroy_id_resp>())?;
                let rdma_ucm_destroy_id { response, id, .. } = call.arguments()?;
                let events_reported = manager.close_id(self.owned(manager, id)?);
                call.respond(response, &rdma_ucm_destroy_id_resp { events_reported })
            }
            RDMA_USER_CM_CMD_BIND_IP => {
                let rdma_ucm_bind_ip { addr, id, .. } = call.arguments()?;
                manager.bind(self.find(manager, id)?, SocketAddress::parse(addr)?)
            }
            RDMA_USER_CM_CMD_RESOLVE_IP => {
                let rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms } = call.arguments()?;
                let has_family = src_addr.as_bytes()[..2] != [0, 0];
                let from = has_family.then(|| SocketAddress::parse(src_addr)).transpose()?;
                manager.resolve_address(
                    self.find(manager, id)?,
                    from,
                    SocketAddress::parse(dst_addr)?,
                    timeout_ms,
                )
            }
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
                let rdma_ucm_resolve_route { id, timeout_ms } = call.arguments()?;
                manager.resolve_route(self.find_bound(manager, id)?, timeout_ms)
            }
            RDMA_USER_CM_CMD_QUERY_ROUTE => {
                call.needs_room(offset_of!(rdma_ucm_query_route_resp, ibdev_index))?;
                let rdma_ucm_query { response, id, .. } = call.arguments()?;
                call.respond(
                    response,
                    &manager.fabric.query_route(&manager.fabric.cm.ids[self.find(manager, id)?]),
                )
            }
            RDMA_USER_CM_CMD_LISTEN => {
                let rdma_ucm_listen { id, backlog } = call.arguments()?;
                manager.listen(self.find(manager, id)?, backlog)
            }
            RDMA_USER_CM_CMD_CONNECT => {
                let rdma_ucm_connect { conn_param, id, ece, .. } = call.arguments()?;
                require(conn_param.valid != 0, Errno::INVAL)?;
                manager.connect(self.find_bound(manager, id)?, &conn_param, ece)
            }
            RDMA_USER_CM_CMD_ACCEPT => {
                let rdma_ucm_accept { uid, conn_param, id, ece, .. } = call.arguments()?;
                let given = (conn_param.valid != 0).then_some(&conn_param);
                manager.accept(self.find_bound(manager, id)?, given, ece)?;
                if given.is_some() {
                    manager.fabric.cm.ids[id].uid = uid;
                }
                Ok(())
            }
            RDMA_USER_CM_CMD_REJECT => {
                let rdma_ucm_reject { id, private_data_len, reason, private_data, .. } = call.arguments()?;
                let reason = if reason == 0 { reason::CONSUMER } else { reason };
                require(matches!(reason, reason::CONSUMER | reason::VENDOR_OPTION), Errno::INVAL)?;
                manager.reject(
                    self.find_bound(manager, id)?,
                    reason,
                    &private_data[..private_data_len.into()],
                )
            }
            RDMA_USER_CM_CMD_DISCONNECT => {
                let rdma_ucm_disconnect { id } = call.arguments()?;
                manager.disconnect(self.find_bound(manager, id)?)
            }
            RDMA_USER_CM_CMD_INIT_QP_ATTR => {
                call.needs_room(size_of::<ferroce_kernel_abi::uverbs::ib_uverbs_qp_attr>())?;
                let rdma_ucm_init_qp_attr { response, id, qp_state } = call.arguments()?;
                let id = &manager.fabric.cm.ids[self.find_bound(manager, id)?];
                call.respond(response, &manager.fabric.qp_attributes(id, qp_state)?)
            }
            RDMA_USER_CM_CMD_SET_OPTION => {
                let option: rdma_ucm_set_option = call.arguments()?;
                let id = self.find(manager, option.id)?;
                set_option(&mut manager.fabric.cm.ids[id], &option, &call.memory)
            }
            RDMA_USER_CM_CMD_NOTIFY => {
                let rdma_ucm_notify { id, event } = call.arguments()?;
                let cm_state = manager.fabric.cm.ids[self.find_bound(manager, id)?].cm_state;
                require(
                    cm_state != IbCmState::None && event == Event::CommunicationEstablished as u32,
                    Errno::INVAL,
                )?;
                manager.establish(id)
            }
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => {
                call.needs_room(size_of::<rdma_ucm_create_id_resp>())?;
                let rdma_ucm_join_ip_mcast { response, uid, addr, id } = call.arguments()?;
                let joined = manager.join(self.find_bound(manager, id)?, SocketAddress::parse(addr)?)?;
                call.respond(response, &rdma_ucm_create_id_resp { id: manager.add_group(id, uid, joined) })
            }
            RDMA_USER_CM_CMD_LEAVE_MCAST => {
                call.needs_room(size_of::<rdma_ucm_destroy_id_resp>())?;
                let rdma_ucm_destroy_id { response, id, .. } = call.arguments()?;
                call.respond(
                    response,
                    &rdma_ucm_destroy_id_resp { events_reported: manager.remove_group(self.number, id)? },
                )
            }
            RDMA_USER_CM_CMD_BIND
            | RDMA_USER_CM_CMD_RESOLVE_ADDR
            | RDMA_USER_CM_CMD_JOIN_MCAST
            | RDMA_USER_CM_CMD_QUERY => Err(Errno::OPNOTSUPP),
            RDMA_USER_CM_CMD_GET_OPTION => Err(Errno::NOSYS),
            _ => Err(Errno::INVAL),
        }
    }

    fn create_id(&self, manager: &mut ConnectionManager, call: &Call) -> Result<()> {
        call.needs_room(size_of::<rdma_ucm_create_id_resp>())?;
        let rdma_ucm_create_id { uid, response, ps: port_space, qp_type: chosen, .. } = call.arguments()?;
        let qp_type = match port_space.into() {
            RDMA_PS_TCP => qp_type::RC,
            RDMA_PS_UDP | RDMA_PS_IPOIB => qp_type::UD,
            RDMA_PS_IB => chosen,
            _ => return Err(Errno::INVAL),
        };
        let record = Id {
            channel: self.number,
            uid,
            port_space,
            qp_type,
            receive_psn: first_psn(),
            ..Id::new_zeroed()
        };
        let (me, ids) = (manager.host.me, &mut manager.fabric.cm.ids);
        let id = ids.vacant()?;
        call.respond(response, &rdma_ucm_create_id_resp { id }).map(|()| ids.put(id, me, record))
    }
}

fn set_option(id: &mut Id, option: &rdma_ucm_set_option, memory: &ProcessMemory) -> Result<()> {
    let byte = || require(option.optlen == 1, Errno::INVAL).and_then(|()| memory.get::<u8>(option.optval));
    let flag = || {
        require(option.optlen == 4, Errno::INVAL).and_then(|()| Ok(memory.get::<i32>(option.optval)? != 0))
    };
    match (option.level, option.optname) {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.type_of_service = byte()?,
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
            let reuse = flag()?;
            require(
                id.state == RdmaCmState::Idle || (reuse && id.state != RdmaCmState::Listen),
                Errno::INVAL,
            )?;
            id.reuse_address = reuse;
        }
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
            require(matches!(id.state, RdmaCmState::Idle | RdmaCmState::AddrBound), Errno::INVAL)?;
            (id.family_only, id.family_only_chosen) = (flag()?, true);
        }
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
            require(matches!(id.qp_type, qp_type::RC | qp_type::XRC_SEND), Errno::INVAL)?;
            (id.ack_timeout, id.ack_timeout_chosen) = (byte()?, true);
        }
        // A path of the program's own. librdmacm then resolves the route in the usual way.
        (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return Err(Errno::OPNOTSUPP),
        _ => return Err(Errno::NOSYS),
    }
    Ok(())
}
