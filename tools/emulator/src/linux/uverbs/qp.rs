//! Creating and querying queue pairs (core/uverbs_cmd.c, core/uverbs_std_types_qp.c).

use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromZeros, IntoBytes};

use super::objects::Events;
use super::{Call, xrc};
use crate::fabric::{ProcessId, Qp, Transport};
use crate::linux::driver::Driver;
use crate::{Errno, Result, require};

const FLAGS: u32 = IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK
    | IB_UVERBS_QP_CREATE_SCATTER_FCS
    | IB_UVERBS_QP_CREATE_CVLAN_STRIPPING
    | IB_UVERBS_QP_CREATE_PCI_WRITE_END_PADDING;

/// A request, whichever front end brought it. The domain of an XRC receive QP stands in for its PD.
struct Wanted {
    transport: Transport,
    pd: u32,
    send_cq: u32,
    receive_cq: u32,
    srq: Option<u32>,
    capacity: ib_uverbs_qp_cap,
    flags: u32,
    signal_all: bool,
    events: Events,
}

fn transport(qp_type: u32) -> Result<Transport> {
    match qp_type {
        IB_UVERBS_QPT_RC => Ok(Transport::Rc),
        IB_UVERBS_QPT_UC => Ok(Transport::Uc),
        IB_UVERBS_QPT_UD => Ok(Transport::Ud),
        IB_UVERBS_QPT_XRC_INI => Ok(Transport::XrcSend),
        IB_UVERBS_QPT_XRC_TGT => Ok(Transport::XrcReceive),
        IB_UVERBS_QPT_RAW_PACKET | IB_UVERBS_QPT_DRIVER => Err(Errno::OPNOTSUPP),
        _ => Err(Errno::INVAL),
    }
}

fn create(call: &mut Call, driver: &mut dyn Driver, wanted: Wanted) -> Result<ib_uverbs_create_qp_resp> {
    let Wanted { transport, capacity, flags, .. } = wanted;
    let mut qp = Qp { device: call.device, transport, capacity, create_flags: flags, ..Qp::new_zeroed() };
    qp.attributes.sq_sig_all = wanted.signal_all.into();
    let shared = transport == Transport::XrcReceive;
    if shared || transport == Transport::XrcSend {
        xrc::require_support(call)?;
    }
    if shared {
        qp.xrc_domain = call.parent(UVERBS_OBJECT_XRCD, wanted.pd)?;
    } else {
        if transport != Transport::XrcSend {
            if let Some(srq) = wanted.srq {
                qp.srq = call.parent(UVERBS_OBJECT_SRQ, srq)?;
                require(call.machine.fabric.srqs[qp.srq].xrc_domain == 0, Errno::INVAL)?;
            }
            qp.receive_cq = call.parent(UVERBS_OBJECT_CQ, wanted.receive_cq)?;
        }
        qp.send_cq = call.parent(UVERBS_OBJECT_CQ, wanted.send_cq)?;
        qp.pd = call.parent(UVERBS_OBJECT_PD, wanted.pd)?;
    }
    let share = shared.then(|| call.machine.fabric.shares.vacant()).transpose()?;
    let (qpn, owner) =
        (call.machine.fabric.qps.vacant()?, if shared { ProcessId::FABRIC } else { call.machine.me });
    driver.create_qp(call, qpn, &mut qp)?;
    call.machine.fabric.qps.put(qpn, owner, qp);
    let qp_handle = call.insert_queue(UVERBS_OBJECT_QP, qpn, wanted.events)?;
    if let Some(share) = share {
        xrc::hold(call, share, UVERBS_OBJECT_QP, qp_handle)?;
    }
    let ib_uverbs_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
        qp.capacity;
    let qpn = call.machine.fabric.public_qpn(qpn);
    let response =
        ib_uverbs_create_qp_resp { qp_handle, qpn, max_send_wr, max_send_sge, ..Default::default() };
    Ok(ib_uverbs_create_qp_resp { max_recv_wr, max_recv_sge, max_inline_data, ..response })
}

fn create_written(
    call: &mut Call,
    driver: &mut dyn Driver,
    request: ib_uverbs_ex_create_qp,
) -> Result<ib_uverbs_create_qp_resp> {
    /// Flags that Linux knows and no model has: cross-channel, managed queues, and a source QP number.
    const UNSUPPORTED: u32 = 0b1_1100 | 1 << 10;
    require(
        request.comp_mask & !IB_UVERBS_CREATE_QP_SUP_COMP_MASK == 0 && request.reserved == 0,
        Errno::INVAL,
    )?;
    // No indirection table can exist.
    require(request.comp_mask == 0, Errno::NOENT)?;
    require(request.create_flags & !(FLAGS | UNSUPPORTED) == 0, Errno::INVAL)?;
    require(request.create_flags & UNSUPPORTED == 0, Errno::OPNOTSUPP)?;
    let ib_uverbs_ex_create_qp {
        max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data, ..
    } = request;
    let mut wanted = Wanted {
        transport: transport(request.qp_type.into())?,
        pd: request.pd_handle,
        send_cq: request.send_cq_handle,
        receive_cq: request.recv_cq_handle,
        srq: (request.is_srq != 0).then_some(request.srq_handle),
        capacity: ib_uverbs_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data },
        flags: request.create_flags,
        signal_all: request.sq_sig_all != 0,
        events: Events::to_default_file(request.user_handle),
    };
    if wanted.transport == Transport::XrcSend {
        (wanted.capacity.max_recv_wr, wanted.capacity.max_recv_sge) = (0, 0);
    }
    create(call, driver, wanted)
}

pub(super) fn create_legacy(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    // After its response pointer, the old request is the start of the extended one.
    let legacy = ib_uverbs_create_qp { reserved: 0, ..call.arguments.request()? };
    let (mut request, common) = (ib_uverbs_ex_create_qp::default(), &legacy.as_bytes()[8..]);
    request.as_mut_bytes()[..common.len()].copy_from_slice(common);
    let response = create_written(call, driver, request)?;
    call.arguments.respond(response)
}

pub(super) fn create_extended(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let base = create_written(call, driver, call.arguments.request()?)?;
    let response_length = call.arguments.response_length::<ib_uverbs_ex_create_qp_resp>();
    call.arguments.respond(ib_uverbs_ex_create_qp_resp { base, comp_mask: 0, response_length })
}

pub(super) fn create_method(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let arguments = &*call.arguments;
    let transport = transport(arguments.constant(UVERBS_ATTR_CREATE_QP_TYPE)?)?;
    let (pd, foreign): (u32, &[u32]) = match transport {
        Transport::XrcReceive => (
            UVERBS_ATTR_CREATE_QP_XRCD_HANDLE,
            &[
                UVERBS_ATTR_CREATE_QP_PD_HANDLE,
                UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE,
                UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE,
            ],
        ),
        Transport::XrcSend => (
            UVERBS_ATTR_CREATE_QP_PD_HANDLE,
            &[UVERBS_ATTR_CREATE_QP_XRCD_HANDLE, UVERBS_ATTR_CREATE_QP_SRQ_HANDLE],
        ),
        _ => (UVERBS_ATTR_CREATE_QP_PD_HANDLE, &[UVERBS_ATTR_CREATE_QP_XRCD_HANDLE]),
    };
    require(!arguments.has(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE), Errno::NOENT)?;
    require(!foreign.iter().any(|&id| arguments.has(id)), Errno::INVAL)?;
    require(!arguments.has(UVERBS_ATTR_CREATE_QP_SOURCE_QPN), Errno::OPNOTSUPP)?;
    let flags = arguments.flags(UVERBS_ATTR_CREATE_QP_FLAGS, FLAGS | IB_UVERBS_QP_CREATE_SQ_SIG_ALL)?;
    // `check_creation_flags`: the flags of the rest belong to raw Ethernet.
    let allowed = match transport {
        Transport::Ud => {
            IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK | IB_UVERBS_QP_CREATE_PCI_WRITE_END_PADDING
        }
        _ => IB_UVERBS_QP_CREATE_PCI_WRITE_END_PADDING,
    };
    require(flags & FLAGS & !allowed == 0, Errno::INVAL)?;
    let wanted = Wanted {
        transport,
        pd: arguments.need_handle(pd)?,
        send_cq: arguments.handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE).unwrap_or(u32::MAX),
        receive_cq: arguments.handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE).unwrap_or(u32::MAX),
        srq: arguments.handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE),
        capacity: arguments.get(UVERBS_ATTR_CREATE_QP_CAP),
        flags: flags & FLAGS,
        signal_all: flags & IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0,
        events: Events::from_attributes(
            arguments,
            UVERBS_ATTR_CREATE_QP_USER_HANDLE,
            UVERBS_ATTR_CREATE_QP_EVENT_FD,
        )?,
    };
    let response = create(call, driver, wanted)?;
    call.arguments.put_created(UVERBS_ATTR_CREATE_QP_HANDLE, response.qp_handle);
    let number = call.machine.fabric.qp_named(response.qpn);
    call.arguments.put_padded(UVERBS_ATTR_CREATE_QP_RESP_CAP, &call.machine.fabric.qps[number].capacity);
    call.arguments.put(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &response.qpn);
    Ok(())
}

pub(super) fn query(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let qpn = call.number(UVERBS_OBJECT_QP, call.arguments.request::<ib_uverbs_query_qp>()?.qp_handle)?;
    let qp = &mut call.machine.fabric.qps[qpn];
    // The drivers take note of the state that they read from the device.
    qp.commanded = qp.state;
    let ib_uverbs_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
        qp.capacity;
    let states = ib_uverbs_query_qp_resp {
        qp_state: qp.state as u8,
        cur_qp_state: qp.state as u8,
        sq_psn: qp.send.psn,
        rq_psn: qp.receive.psn,
        ..qp.attributes
    };
    let mut response = ib_uverbs_query_qp_resp {
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        ..states
    };
    driver.query_qp(qp, &mut response);
    call.arguments.respond(response)
}
