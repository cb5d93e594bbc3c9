//! Changing a QP's state and attributes (`modify_qp` in core/uverbs_cmd.c, `_ib_modify_qp` in core/verbs.c).
#![allow(missing_docs, reason = "the bits of the mask are those of `ibv_modify_qp`")]

use ferroce_kernel_abi::uverbs::*;
use zerocopy::FromZeros;

use super::{Call, address, port_attributes};
use crate::fabric::{Cursor, Event, Linux, PSN_MASK, Qp, QpState, Retries, Subject, Transport};
use crate::linux::driver::Driver;
use crate::{Errno, Result, require};

bitflags::bitflags! {
    /// `enum ib_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CURRENT_STATE = 1 << 1;
        const NOTIFY_DRAINED = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const ADDRESS = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_COUNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RECEIVE_PSN = 1 << 12;
        const READ_DEPTH = 1 << 13;
        const ALTERNATE_PATH = 1 << 14;
        const RNR_TIMER = 1 << 15;
        const SEND_PSN = 1 << 16;
        const RESPONDER_DEPTH = 1 << 17;
        const MIGRATION_STATE = 1 << 18;
        const CAPACITY = 1 << 19;
        const DESTINATION_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

/// A modification, for the driver to judge.
#[derive(Clone, Copy)]
pub struct Change {
    pub mask: Mask,
    pub from: QpState,
    pub to: QpState,
}

/// The attributes that a transition requires, and those that it allows besides (`qp_state_table`).
fn rules(from: QpState, to: QpState, transport: Transport) -> Option<(Mask, Mask)> {
    use QpState::*;
    let only = |condition: bool, mask: Mask| if condition { mask } else { Mask::empty() };
    let (none, datagram, reliable) = (Mask::empty(), transport == Transport::Ud, transport.is_reliable());
    let requester = matches!(transport, Transport::Rc | Transport::XrcSend);
    let responder = matches!(transport, Transport::Rc | Transport::XrcReceive);
    let rights = if datagram { Mask::QKEY } else { Mask::ACCESS };
    let paths = only(!datagram, Mask::ALTERNATE_PATH | Mask::MIGRATION_STATE);
    let responding = only(responder, Mask::RESPONDER_DEPTH | Mask::RNR_TIMER);
    let requesting = only(reliable, Mask::TIMEOUT)
        | only(requester, Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::READ_DEPTH);
    let running = Mask::CURRENT_STATE | rights | paths | only(responder, Mask::RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (Mask::PKEY_INDEX | Mask::PORT | rights, none),
        (Init, Init) => (none, Mask::PKEY_INDEX | Mask::PORT | rights),
        (Init, ReadyToReceive) => (
            only(!datagram, Mask::ADDRESS | Mask::PATH_MTU | Mask::DESTINATION_QPN | Mask::RECEIVE_PSN)
                | responding,
            Mask::PKEY_INDEX | rights | only(!datagram, Mask::ALTERNATE_PATH),
        ),
        (ReadyToReceive, ReadyToSend) => (Mask::SEND_PSN | requesting, running),
        (ReadyToSend | Drained, ReadyToSend) => (none, running),
        (ReadyToSend, Drained) => (none, Mask::NOTIFY_DRAINED),
        (Drained, Drained) => {
            let routing = only(!datagram, Mask::ADDRESS) | only(reliable, Mask::PORT);
            (none, Mask::PKEY_INDEX | rights | paths | routing | requesting | responding)
        }
        (SendError, ReadyToSend) => (none, only(!reliable, Mask::CURRENT_STATE | rights)),
        _ => return None,
    })
}

/// `ib_modify_qp_is_ok`.
fn is_allowed(Change { mask, from, to }: Change, transport: Transport) -> bool {
    let stated = !mask.contains(Mask::CURRENT_STATE)
        || !matches!(from, QpState::Reset | QpState::Init | QpState::Error);
    let fits =
        |(required, optional)| mask.contains(required) && (required | optional | Mask::STATE).contains(mask);
    stated && rules(from, to, transport).is_some_and(fits)
}

fn state(number: u8) -> Result<QpState> {
    use QpState::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, Drained, SendError, Error]
        .get(usize::from(number))
        .copied()
        .ok_or(Errno::INVAL)
}

/// Checks the ports, and gives the mask as the driver sees it.
fn check_ports(call: &Call, qp: &Qp, request: &mut ib_uverbs_modify_qp, mut mask: Mask) -> Result<Mask> {
    if mask.contains(Mask::PORT) {
        call.nic().port(request.port_num)?;
    }
    if mask.contains(Mask::ADDRESS) {
        let port = request.dest.port_num;
        call.nic().port(port)?;
        if mask.contains(Mask::STATE) && request.qp_state == QpState::ReadyToReceive as u8 {
            require(port == qp.attributes.port_num, Errno::INVAL)?;
        } else {
            require(!mask.contains(Mask::PORT) || port == request.port_num, Errno::INVAL)?;
            (mask, request.port_num) = (mask | Mask::PORT, port);
        }
    }
    if mask.contains(Mask::ALTERNATE_PATH) {
        call.nic().port(request.alt_port_num)?;
        require(request.alt_port_num == request.alt_dest.port_num, Errno::INVAL)?;
    }
    // `modify_qp_mask`.
    Ok(match qp.transport {
        Transport::XrcSend => mask - Mask::RESPONDER_DEPTH - Mask::RNR_TIMER,
        Transport::XrcReceive => mask - Mask::READ_DEPTH - Mask::RETRY_COUNT - Mask::RNR_RETRY,
        _ => mask,
    })
}

fn apply(qp: &mut Qp, request: &ib_uverbs_modify_qp, mask: Mask) {
    macro_rules! copy {
        ($($bit:ident: $($field:ident $(& $width:literal)?),+;)*) => {$(
            if mask.contains(Mask::$bit) {
                $(qp.attributes.$field = request.$field $(& $width)?;)+
            }
        )*};
    }
    copy! {
        ACCESS: qp_access_flags;
        PKEY_INDEX: pkey_index;
        PORT: port_num;
        QKEY: qkey;
        ADDRESS: dest;
        PATH_MTU: path_mtu;
        TIMEOUT: timeout & 0x1f;
        RETRY_COUNT: retry_cnt & 7;
        RNR_RETRY: rnr_retry & 7;
        READ_DEPTH: max_rd_atomic;
        ALTERNATE_PATH: alt_dest, alt_pkey_index, alt_port_num, alt_timeout;
        RNR_TIMER: min_rnr_timer & 0x1f;
        RESPONDER_DEPTH: max_dest_rd_atomic;
        MIGRATION_STATE: path_mig_state;
        DESTINATION_QPN: dest_qp_num & 0xff_ffff;
    }
    if mask.contains(Mask::RECEIVE_PSN) {
        qp.receive.psn = request.rq_psn & PSN_MASK;
    }
    if mask.contains(Mask::SEND_PSN) {
        qp.send.psn = request.sq_psn & PSN_MASK;
    }
}

fn modify(
    call: &mut Call,
    driver: &mut dyn Driver,
    mut request: ib_uverbs_modify_qp,
    known: Mask,
) -> Result<()> {
    const CONTROLLED_QKEY: u32 = 1 << 31;
    let mask =
        Mask::from_bits(request.attr_mask).filter(|mask| known.contains(*mask)).ok_or(Errno::OPNOTSUPP)?;
    let qpn = call.number(UVERBS_OBJECT_QP, request.qp_handle)?;
    call.machine.catch_up(qpn);
    let mut qp = call.machine.fabric.qps[qpn];
    let mask = check_ports(call, &qp, &mut request, mask)?;
    let from = if mask.contains(Mask::CURRENT_STATE) { state(request.cur_qp_state)? } else { qp.commanded };
    let to = if mask.contains(Mask::STATE) { state(request.qp_state)? } else { from };
    // It takes CAP_NET_RAW, which the emulator gives no one.
    let privileged = mask.contains(Mask::QKEY) && request.qkey & CONTROLLED_QKEY != 0;
    require(!privileged || call.linux() == Linux::V5_10, Errno::PERM)?;
    apply(&mut qp, &request, mask);

    if mask.contains(Mask::ADDRESS) {
        qp.path = address::check(call, &request.dest)?;
        if qp.transport != Transport::Ud {
            qp.path = address::resolve(call, qp.path)?;
            qp.attributes.dest.hop_limit = qp.path.hop_limit;
        }
    }
    let port = call.nic().port(qp.attributes.port_num);
    if mask.contains(Mask::ALTERNATE_PATH) {
        address::check(call, &request.alt_dest)?;
        require(port?.infiniband && call.nic().port(request.alt_port_num)?.infiniband, Errno::INVAL)?;
    }
    // In Linux, each driver makes the following checks itself.
    let change = Change { mask, from, to };
    require(is_allowed(change, qp.transport), Errno::INVAL)?;
    if mask.contains(Mask::PKEY_INDEX) {
        require(request.pkey_index < port_attributes(call.nic(), port?).pkey_tbl_len, Errno::INVAL)?;
    }
    let limits = call.model().attributes().base;
    require(u32::from(qp.attributes.max_rd_atomic) <= limits.max_qp_init_rd_atom, Errno::INVAL)?;
    require(u32::from(qp.attributes.max_dest_rd_atomic) <= limits.max_qp_rd_atom, Errno::INVAL)?;
    require(!mask.contains(Mask::PATH_MTU) || (1..=5).contains(&request.path_mtu), Errno::INVAL)?;
    // The device refuses a transition from a state that it has left.
    require(from == qp.state || matches!(to, QpState::Reset | QpState::Error), Errno::INVAL)?;
    if matches!(to, QpState::Reset | QpState::Error) {
        call.machine.let_peer_flush(qpn)?;
    }
    driver.modify_qp(call, qpn, &mut qp, change)?;

    if to == QpState::Reset {
        qp.attributes =
            ib_uverbs_query_qp_resp { sq_sig_all: qp.attributes.sq_sig_all, ..Default::default() };
        (qp.established, qp.retries, qp.send.last_was_unsignaled) = (false, Retries::new_zeroed(), false);
        for queue in [&mut qp.send, &mut qp.receive] {
            (queue.producer, queue.cursor, queue.psn) = (0, Cursor::new_zeroed(), 0);
        }
    }
    if from == QpState::Reset {
        qp.started = crate::now();
    }
    qp.commanded = to;
    call.machine.fabric.qps[qpn] = qp;
    call.machine.engine().change_state(qpn, to);
    // The card has caught up with what was posted, so the queue has already drained.
    if (from, to) == (QpState::ReadyToSend, QpState::Drained)
        && mask.contains(Mask::NOTIFY_DRAINED)
        && request.en_sqd_async_notify != 0
    {
        call.machine.engine().raise(qpn, Event::SendQueueDrained);
    }
    call.touched_queue =
        Some((Subject::Qp, call.objects.get(UVERBS_OBJECT_QP, request.qp_handle)?.user_handle));
    Ok(())
}

pub(super) fn legacy(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    modify(call, driver, call.arguments.request()?, Mask::all() - Mask::RATE_LIMIT)
}

/// The table allows a rate limit only on raw Ethernet QPs, so its value is never needed.
pub(super) fn extended(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    modify(call, driver, call.arguments.request::<ib_uverbs_ex_modify_qp>()?.base, Mask::all())?;
    let response_length = call.arguments.response_length::<ib_uverbs_ex_modify_qp_resp>();
    call.arguments.respond(ib_uverbs_ex_modify_qp_resp { comp_mask: 0, response_length })
}
