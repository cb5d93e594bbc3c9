//! The objects of a device, as `rdma resource` lists them.

use std::collections::BTreeMap;

use ferroce_kernel_abi::netlink::*;
use ferroce_kernel_abi::uverbs::{IB_UVERBS_SRQT_BASIC, IB_UVERBS_SRQT_XRC, RDMA_DRIVER_HNS};
use zerocopy::IntoBytes;

use super::devices::{device_in, handle, port_in};
use super::message::{Attributes, Request};
use crate::fabric::cm::{Id, RdmaCmState, SocketAddress, qp_type};
use crate::fabric::{ProcessId, State, Transport};
use crate::{Errno, Machine, Result};

/// So many of the longest entries fit in the page that `rdma` reads into.
const ENTRIES_PER_MESSAGE: usize = 8;

struct Resource {
    number: u32,
    /// 0 if it has none.
    port: u8,
    owner: Option<ProcessId>,
    attributes: Attributes,
}

struct Kind {
    name: &'static str,
    command: u16,
    /// The attributes that hold the list and each entry of it.
    table: (u16, u16),
    /// The attribute that holds an object's number.
    id: u16,
    list: fn(&State, u8) -> Vec<Resource>,
}

const KINDS: [Kind; 7] = [
    Kind {
        name: "pd",
        command: RDMA_NLDEV_CMD_RES_PD_GET,
        table: (RDMA_NLDEV_ATTR_RES_PD, RDMA_NLDEV_ATTR_RES_PD_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_PDN,
        list: pds,
    },
    Kind {
        name: "cq",
        command: RDMA_NLDEV_CMD_RES_CQ_GET,
        table: (RDMA_NLDEV_ATTR_RES_CQ, RDMA_NLDEV_ATTR_RES_CQ_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_CQN,
        list: cqs,
    },
    Kind {
        name: "qp",
        command: RDMA_NLDEV_CMD_RES_QP_GET,
        table: (RDMA_NLDEV_ATTR_RES_QP, RDMA_NLDEV_ATTR_RES_QP_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_LQPN,
        list: qps,
    },
    Kind {
        name: "cm_id",
        command: RDMA_NLDEV_CMD_RES_CM_ID_GET,
        table: (RDMA_NLDEV_ATTR_RES_CM_ID, RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_CM_IDN,
        list: cm_ids,
    },
    Kind {
        name: "mr",
        command: RDMA_NLDEV_CMD_RES_MR_GET,
        table: (RDMA_NLDEV_ATTR_RES_MR, RDMA_NLDEV_ATTR_RES_MR_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_MRN,
        list: mrs,
    },
    Kind {
        name: "ctx",
        command: RDMA_NLDEV_CMD_RES_CTX_GET,
        table: (RDMA_NLDEV_ATTR_RES_CTX, RDMA_NLDEV_ATTR_RES_CTX_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_CTXN,
        list: contexts,
    },
    Kind {
        name: "srq",
        command: RDMA_NLDEV_CMD_RES_SRQ_GET,
        table: (RDMA_NLDEV_ATTR_RES_SRQ, RDMA_NLDEV_ATTR_RES_SRQ_ENTRY),
        id: RDMA_NLDEV_ATTR_RES_SRQN,
        list: srqs,
    },
];

/// How many objects of each kind a device has.
pub fn summary(machine: &Machine, device: u8) -> Attributes {
    let entries = KINDS.iter().map(|kind| {
        Attributes::default().with_text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, kind.name).with(
            RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR,
            &((kind.list)(machine.fabric(), device).len() as u64),
        )
    });
    handle(machine.fabric(), device)
        .with_table((RDMA_NLDEV_ATTR_RES_SUMMARY, RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY), entries)
}

/// `res_get_common_dumpit` and `res_get_common_doit`.
pub fn execute(machine: &Machine, command: u16, request: &Request, is_dump: bool) -> Result<Vec<Attributes>> {
    let (fabric, kind) =
        (machine.fabric(), KINDS.iter().find(|kind| kind.command == command).ok_or(Errno::INVAL)?);
    let device = device_in(fabric, request)?;
    let has_ports = matches!(command, RDMA_NLDEV_CMD_RES_QP_GET | RDMA_NLDEV_CMD_RES_CM_ID_GET);
    let port = port_in(fabric, device, request)?.filter(|_| has_ports);
    let mut resources =
        (kind.list)(fabric, device).into_iter().filter(|found| port.is_none_or(|port| port == found.port));
    let describe = |Resource { number, port, owner, attributes }| {
        attributes
            .with(kind.id, &number)
            .with_optional(RDMA_NLDEV_ATTR_PORT_INDEX, (port != 0).then_some(u32::from(port)))
            .with_optional(RDMA_NLDEV_ATTR_RES_PID, owner.and_then(|owner| machine.pid_of(owner)))
    };
    if !is_dump {
        let wanted = request.number(kind.id)?.ok_or(Errno::INVAL)?;
        let found = resources.find(|found| found.number == wanted).ok_or(Errno::NOENT)?;
        return Ok(vec![Attributes([handle(fabric, device).0, describe(found).0].concat())]);
    }
    let (mut entries, mut messages) = (resources.map(describe).peekable(), Vec::new());
    while entries.peek().is_some() {
        messages
            .push(handle(fabric, device).with_table(kind.table, entries.by_ref().take(ENTRIES_PER_MESSAGE)));
    }
    Ok(messages)
}

/// Gives a function that says how often a number is among `numbers`.
fn tally(numbers: impl Iterator<Item = u32>) -> impl Fn(u32) -> u64 {
    let mut counts = BTreeMap::new();
    numbers.for_each(|number| *counts.entry(number).or_default() += 1);
    move |number| counts.get(&number).copied().unwrap_or(0)
}

fn pds(fabric: &State, device: u8) -> Vec<Resource> {
    let of_queues = fabric.qps.iter().map(|(_, qp)| qp.pd).chain(fabric.srqs.iter().map(|(_, srq)| srq.pd));
    let users = tally(of_queues.chain(fabric.keys.iter().map(|(_, key)| key.pd)));
    let describe = |number| {
        let attributes = Attributes::default().with(RDMA_NLDEV_ATTR_RES_USECNT, &users(number));
        Resource { number, port: 0, owner: fabric.pds.owner(number), attributes }
    };
    fabric.pds.select(|pd| pd.device == device).into_iter().map(describe).collect()
}

fn cqs(fabric: &State, device: u8) -> Vec<Resource> {
    let of_qps = fabric.qps.iter().flat_map(|(_, qp)| [qp.send_cq, qp.receive_cq]);
    let users = tally(of_qps.chain(fabric.srqs.iter().map(|(_, srq)| srq.cq)));
    // The ConnectX drivers keep one entry spare.
    let spare = u32::from(fabric.device(device).model().identity().driver_id != RDMA_DRIVER_HNS);
    let describe = |number| {
        let attributes = Attributes::default()
            .with(RDMA_NLDEV_ATTR_RES_CQE, &(fabric.cqs[number].ring.entries - spare))
            .with(RDMA_NLDEV_ATTR_RES_USECNT, &users(number))
            .with(RDMA_NLDEV_ATTR_DEV_DIM, &0u8);
        Resource { number, port: 0, owner: fabric.cqs.owner(number), attributes }
    };
    fabric.cqs.select(|cq| cq.device == device).into_iter().map(describe).collect()
}

fn qps(fabric: &State, device: u8) -> Vec<Resource> {
    let describe = |number| {
        let qp = &fabric.qps[number];
        let kind = match qp.transport {
            Transport::Rc => qp_type::RC,
            Transport::Uc => qp_type::UC,
            Transport::Ud => qp_type::UD,
            Transport::XrcSend => qp_type::XRC_SEND,
            Transport::XrcReceive => qp_type::XRC_RECEIVE,
        };
        let is_connected = matches!(qp.transport, Transport::Rc | Transport::Uc);
        let attributes = Attributes::default()
            .with_optional(RDMA_NLDEV_ATTR_RES_PDN, (qp.pd != 0).then_some(qp.pd))
            .with_optional(RDMA_NLDEV_ATTR_RES_RQPN, is_connected.then_some(qp.attributes.dest_qp_num))
            .with_optional(RDMA_NLDEV_ATTR_RES_RQ_PSN, is_connected.then_some(qp.receive.psn))
            .with(RDMA_NLDEV_ATTR_RES_SQ_PSN, &qp.send.psn)
            .with_optional(
                RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE,
                (kind != qp_type::UD).then_some(qp.attributes.path_mig_state),
            )
            .with(RDMA_NLDEV_ATTR_RES_TYPE, &kind)
            .with(RDMA_NLDEV_ATTR_RES_STATE, &(qp.state as u8));
        Resource {
            number: fabric.public_qpn(number),
            port: qp.attributes.port_num,
            owner: fabric.holder_of_qp(number),
            attributes,
        }
    };
    fabric.qps.select(|qp| qp.device == device).into_iter().map(describe).collect()
}

fn cm_ids(fabric: &State, device: u8) -> Vec<Resource> {
    let storage = |address: SocketAddress| {
        let mut storage = [0u8; size_of::<libc::sockaddr_storage>()];
        storage[..size_of_val(&address)].copy_from_slice(address.as_bytes());
        (storage[..2] != [0, 0]).then_some(storage)
    };
    let describe = |number| {
        let id = &fabric.cm.ids[number];
        let qpn = Some(id.conn_param.qp_num).filter(|&qpn| qpn != 0);
        let attributes = Attributes::default()
            .with_optional(RDMA_NLDEV_ATTR_RES_LQPN, qpn)
            .with_optional(RDMA_NLDEV_ATTR_RES_TYPE, qpn.map(|_| id.qp_type))
            .with(RDMA_NLDEV_ATTR_RES_PS, &u32::from(id.port_space))
            .with(RDMA_NLDEV_ATTR_RES_STATE, &(id.state as u8))
            .with_optional(RDMA_NLDEV_ATTR_RES_SRC_ADDR, storage(id.source))
            .with_optional(RDMA_NLDEV_ATTR_RES_DST_ADDR, storage(id.destination));
        Resource { number, port: id.route.port, owner: fabric.cm.ids.owner(number), attributes }
    };
    // An id that listens on a wildcard address does so on every device.
    let is_on_device =
        |id: &Id| id.bound_port().map_or(id.state == RdmaCmState::Listen, |place| place.0 == device);
    fabric.cm.ids.select(is_on_device).into_iter().map(describe).collect()
}

fn mrs(fabric: &State, device: u8) -> Vec<Resource> {
    let describe = |number| {
        let key = &fabric.keys[number];
        let attributes = Attributes::default()
            .with(RDMA_NLDEV_ATTR_RES_MRLEN, &key.length)
            .with(RDMA_NLDEV_ATTR_RES_PDN, &key.pd);
        Resource { number, port: 0, owner: fabric.keys.owner(number), attributes }
    };
    fabric
        .keys
        .select(|key| !key.is_window() && fabric.pds[key.pd].device == device)
        .into_iter()
        .map(describe)
        .collect()
}

fn contexts(fabric: &State, device: u8) -> Vec<Resource> {
    let describe = |number| Resource {
        number,
        port: 0,
        owner: fabric.contexts.owner(number),
        attributes: Attributes::default(),
    };
    fabric.contexts.select(|context| context.device == device).into_iter().map(describe).collect()
}

fn srqs(fabric: &State, device: u8) -> Vec<Resource> {
    let describe = |number| {
        let srq = &fabric.srqs[number];
        let kind = if srq.xrc_domain == 0 { IB_UVERBS_SRQT_BASIC } else { IB_UVERBS_SRQT_XRC };
        let attributes = Attributes::default()
            .with(RDMA_NLDEV_ATTR_RES_TYPE, &(kind as u8))
            .with(RDMA_NLDEV_ATTR_RES_PDN, &srq.pd)
            .with_optional(RDMA_NLDEV_ATTR_RES_CQN, (srq.cq != 0).then_some(srq.cq));
        Resource { number, port: 0, owner: fabric.srqs.owner(number), attributes }
    };
    fabric.srqs.select(|srq| srq.device == device).into_iter().map(describe).collect()
}
