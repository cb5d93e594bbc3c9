//! Takes queue pairs from reset to ready, without a connection manager.

use crate::abi::*;
use crate::{ALL_ACCESS, Context, Pd, Qp, QpSpec};
use std::io;
use std::net::Ipv6Addr;

/// The Q_Key that [`Qp::connect`] gives a UD queue pair.
pub const QKEY: u32 = 0x1111_1111;

/// How to reach a peer, and how hard to try.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Path {
    pub address: ibv_ah_attr,
    pub mtu: ibv_mtu,
    /// Reads and atomics in flight, each way.
    pub reads: u8,
    pub timeout: u8,
    pub retries: u8,
    /// 7 means for ever.
    pub rnr_retries: u8,
    /// What the peer may do.
    pub access: u32,
}

/// A transition's attributes and mask.
pub type Transition = (ibv_qp_attr, u32);

impl Context {
    /// The path from a port to itself, by its last IPv4 GID (RoCE v2 follows v1), or else by GID 0.
    pub fn local_path(&self, port: u8) -> io::Result<Path> {
        let table = 0..self.query_port(port)?.gid_tbl_len.min(32) as u8;
        let ipv4 = |gid: [u8; 16]| Ipv6Addr::from(gid).to_ipv4_mapped().is_some();
        self.path_by_gid(
            port,
            table.rev().find(|&index| self.query_gid(port, index).is_ok_and(ipv4)).unwrap_or(0),
        )
    }

    /// The path from a port to itself by this GID.
    pub fn path_by_gid(&self, port: u8, sgid_index: u8) -> io::Result<Path> {
        let (attributes, dgid) = (self.query_port(port)?, ibv_gid { raw: self.query_gid(port, sgid_index)? });
        let grh = ibv_global_route { dgid, sgid_index, hop_limit: 64, ..Default::default() };
        let address =
            ibv_ah_attr { grh, dlid: attributes.lid, is_global: 1, port_num: port, ..Default::default() };
        let mtu = attributes.active_mtu;
        Ok(Path { address, mtu, reads: 4, timeout: 14, retries: 7, rnr_retries: 7, access: ALL_ACCESS })
    }
}

impl Path {
    /// The steps to INIT, RTR and RTS, for a QP of this kind whose peer has the number `peer`.
    pub fn transitions(&self, kind: ibv_qp_type, peer: u32) -> [Transition; 3] {
        let attributes = ibv_qp_attr {
            port_num: self.address.port_num,
            qkey: QKEY,
            qp_access_flags: self.access,
            ah_attr: self.address,
            path_mtu: self.mtu,
            dest_qp_num: peer,
            max_dest_rd_atomic: self.reads,
            max_rd_atomic: self.reads,
            min_rnr_timer: 1,
            timeout: self.timeout,
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries,
            ..Default::default()
        };
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let responder = route | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        let (init, receive, send) = match kind {
            IBV_QPT_UD => (IBV_QP_QKEY, 0, 0),
            IBV_QPT_UC => (IBV_QP_ACCESS_FLAGS, route, 0),
            IBV_QPT_XRC_SEND => (IBV_QP_ACCESS_FLAGS, route, requester),
            IBV_QPT_XRC_RECV => (IBV_QP_ACCESS_FLAGS, responder, IBV_QP_TIMEOUT),
            _ => (IBV_QP_ACCESS_FLAGS, responder, requester),
        };
        [
            (IBV_QPS_INIT, init | IBV_QP_PKEY_INDEX | IBV_QP_PORT),
            (IBV_QPS_RTR, receive),
            (IBV_QPS_RTS, send | IBV_QP_SQ_PSN),
        ]
        .map(|(qp_state, mask)| (ibv_qp_attr { qp_state, ..attributes }, mask | IBV_QP_STATE))
    }
}

impl Qp {
    /// Takes the QP from reset to RTS. A UD queue pair ignores `peer`.
    pub fn connect(&self, path: &Path, peer: u32) -> io::Result<()> {
        path.transitions(self.kind(), peer)
            .iter()
            .try_for_each(|(attributes, mask)| self.modify(attributes, *mask))
    }
}

impl Pd {
    /// Two QPs of one specification, in RTS and connected to each other.
    pub fn connected_pair(&self, spec: &QpSpec, path: &Path) -> io::Result<(Qp, Qp)> {
        let (a, b) = (self.create_qp(spec)?, self.create_qp(spec)?);
        a.connect(path, b.number())?;
        b.connect(path, a.number())?;
        Ok((a, b))
    }

    /// A QP in RTS that is connected to itself.
    pub fn loopback_qp(&self, spec: &QpSpec, path: &Path) -> io::Result<Qp> {
        let qp = self.create_qp(spec)?;
        qp.connect(path, qp.number()).map(|()| qp)
    }
}
