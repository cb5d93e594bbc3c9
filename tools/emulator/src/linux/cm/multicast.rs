//! Joining multicast groups. librdmacm attaches the queue pair itself, once it has the group's GID.

use std::net::IpAddr;

use ferroce_kernel_abi::rdma_cm::{RDMA_PS_UDP, rdma_ucm_ud_param};

use super::ConnectionManager;
use crate::fabric::cm::{CmEvent, CmEventType, Id, RdmaCmState, Route, SocketAddress};
use crate::{Errno, Result, require};

const MULTICAST_QP: u32 = 0xff_ffff;
const FIRST_MULTICAST_LID: u16 = 0xc000;
/// The kernel's own `ENOTSUPP`, which leaks out here.
const NOT_SUPPORTED: Errno = Errno::from_raw_os_error(524);

/// The GID of an IP group on InfiniBand: IPoIB's mapping (RFC 4391), which rdma_cm marks as its own.
fn infiniband_group(id: &Id, group: IpAddr) -> [u8; 16] {
    let (signature, low): (u128, u128) = match group {
        IpAddr::V4(group) => (0x401b, (group.to_bits() & 0x0fff_ffff).into()),
        IpAddr::V6(group) if group.to_bits() >> 96 & 0xfff0_ffff == 0xff10_a01b => return group.octets(),
        IpAddr::V6(group) => (0x601b, group.to_bits() & ((1 << 80) - 1)),
    };
    let signature = if u32::from(id.port_space) == RDMA_PS_UDP { signature & 0xff00 | 1 } else { signature };
    (0xff12 << 112 | signature << 96 | 0xffff << 80 | low).to_be_bytes()
}

impl ConnectionManager<'_> {
    /// The event that tells an id how to send to a group.
    pub(super) fn join(&self, number: u32, group: SocketAddress) -> Result<CmEvent> {
        let id = &self.fabric.cm.ids[number];
        require(
            matches!(id.state, RdmaCmState::AddrBound | RdmaCmState::AddrResolved) && id.is_datagram(),
            Errno::INVAL,
        )?;
        require(!group.ip().is_unspecified(), Errno::INVAL)?;
        let (destination, destination_lid) =
            if self.fabric.port_at((id.route.device, id.route.port)).infiniband {
                let gid = infiniband_group(id, group.ip());
                (gid, FIRST_MULTICAST_LID + u16::from_be_bytes([gid[14], gid[15]]) % 0x3fff)
            } else {
                require(group.ip().is_ipv4(), NOT_SUPPORTED)?;
                (group.gid(), 0)
            };
        let mut ah_attr = self.fabric.address_vector(&Route { destination, destination_lid, ..id.route });
        (ah_attr.is_global, ah_attr.grh.dgid) = (1, destination);
        let parameters =
            rdma_ucm_ud_param { qp_num: MULTICAST_QP, qkey: id.qkey(), ah_attr, ..Default::default() };
        Ok(CmEvent::new(CmEventType::MulticastJoin).with(&parameters))
    }
}
