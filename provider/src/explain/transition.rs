//! Why `ibv_modify_qp` was refused.

use std::fmt::{self, Display};

use ferroce_verbs_abi::*;

use super::names::{ATTRIBUTES, QP_TYPES, STATES, mtu_bytes};
use super::{Error, is_open, path};
use crate::device::Device;
use crate::refuse;
use crate::uverbs::ModifyQp;

const RC: u32 = 1 << IBV_QPT_RC;
const UC: u32 = 1 << IBV_QPT_UC;
const UD: u32 = 1 << IBV_QPT_UD;
const XRC_SEND: u32 = 1 << IBV_QPT_XRC_SEND;
const XRC_RECV: u32 = 1 << IBV_QPT_XRC_RECV;
const RELIABLE: u32 = RC | XRC_SEND | XRC_RECV;
const CONNECTED: u32 = RELIABLE | UC;
const ANY: u32 = CONNECTED | UD;

const RETRIES: u32 = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
const RESPONSES: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
const PLACE: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
const MIGRATION: u32 = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;

/// Types of QP, the attributes that they must give, and those that they may.
type Rule = (u32, u32, u32);

const WHILE_SENDING: [Rule; 4] = [
    (ANY, 0, IBV_QP_CUR_STATE),
    (UD, 0, IBV_QP_QKEY),
    (CONNECTED, 0, IBV_QP_ACCESS_FLAGS | MIGRATION),
    (RELIABLE, 0, IBV_QP_MIN_RNR_TIMER),
];

/// What Linux's `qp_state_table` says of a transition, if there is one: the required and the allowed bits.
fn masks(from: ibv_qp_state, to: ibv_qp_state, kind: ibv_qp_type) -> Option<(u32, u32)> {
    let (own, shared): (&[Rule], &[Rule]) = match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (&[], &[]),
        (IBV_QPS_RESET, IBV_QPS_INIT) => {
            (&[(ANY, PLACE, 0), (UD, IBV_QP_QKEY, 0), (CONNECTED, IBV_QP_ACCESS_FLAGS, 0)], &[])
        }
        (IBV_QPS_INIT, IBV_QPS_INIT) => {
            (&[(ANY, 0, PLACE), (UD, 0, IBV_QP_QKEY), (CONNECTED, 0, IBV_QP_ACCESS_FLAGS)], &[])
        }
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            &[
                (UD, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
                (CONNECTED, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, 0),
                (CONNECTED, 0, IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX),
                (RC | XRC_RECV, RESPONSES, 0),
            ],
            &[],
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (
            &[(ANY, IBV_QP_SQ_PSN, 0), (RELIABLE, IBV_QP_TIMEOUT, 0), (RC | XRC_SEND, RETRIES, 0)],
            &WHILE_SENDING,
        ),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (&[], &WHILE_SENDING),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (&[(ANY, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY)], &[]),
        (IBV_QPS_SQD, IBV_QPS_SQD) => (
            &[
                (UD, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
                (CONNECTED, 0, IBV_QP_AV | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | MIGRATION),
                (RELIABLE, 0, IBV_QP_PORT | IBV_QP_TIMEOUT | RETRIES | RESPONSES),
            ],
            &[],
        ),
        (IBV_QPS_SQE, IBV_QPS_RTS) => {
            (&[(UD, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY), (UC, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS)], &[])
        }
        _ => return None,
    };
    // Linux drops what is about the half that an XRC QP does not have.
    let ignored: &[Rule] = &[(XRC_SEND, 0, RESPONSES), (XRC_RECV, 0, RETRIES)];
    let rules =
        own.iter().chain(shared).chain(ignored).filter(|rule| rule.0.checked_shr(kind).unwrap_or(0) & 1 != 0);
    Some(rules.fold((0, IBV_QP_STATE), |(required, allowed), &(_, must, may)| {
        (required | must, allowed | must | may)
    }))
}

/// How the message about a change of QP `number` starts.
pub fn subject(number: u32, attributes: &ibv_qp_attr, mask: u32) -> impl Display {
    fmt::from_fn(move |out| match mask & IBV_QP_STATE {
        0 => write!(out, "QP {number:#x} cannot be modified"),
        _ => write!(out, "QP {number:#x} cannot go to {}", STATES.of(attributes.qp_state)),
    })
}

/// Explains the kernel's refusal. `public` has the state that the program last set or saw.
#[cold]
pub fn refused(device: &Device, public: &ibv_qp, change: &ModifyQp<'_>, error: Error) -> Error {
    let ModifyQp { attributes: wanted, mask, .. } = *change;
    let subject = subject(public.qp_num, wanted, mask);
    if mask & IBV_QP_AV != 0 {
        path::refused(device, format_args!("{subject}"), &wanted.ah_attr, error);
    }
    if !is_open(error) || !matches!(error.0, libc::EINVAL | libc::EPERM | libc::EOPNOTSUPP) {
        return error;
    }
    let known = device.kernel.query_qp(change.handle, IBV_QP_STATE | IBV_QP_PORT).map(|answer| answer.0);
    let (from, own_port) = known.map_or((public.state, 0), |known| (known.qp_state, known.port_num));
    let (state, kind) = (STATES.of(from), QP_TYPES.of(public.qp_type));
    macro_rules! because {
        ($($why:tt)+) => { return refuse!(device, error.0, "{subject}: {}", format_args!($($why)+)) };
    }

    let Some((required, allowed)) = masks(from, change.new_state().unwrap_or(from), public.qp_type) else {
        let way = match from {
            IBV_QPS_ERR => "From there the only way is through RESET, then INIT, RTR and RTS",
            _ => "A QP goes from RESET to INIT, RTR and RTS, one call for each",
        };
        because!("it is in {state}. {way}.");
    };
    let names = |bits| ATTRIBUTES.bits("IBV_QP_", bits);
    let (missing, extra) = (required & !mask, mask & !allowed);
    if missing | extra != 0 {
        let faults = fmt::from_fn(|out| match (missing, extra) {
            (_, 0) => write!(out, "needs {} in attr_mask", names(missing)),
            (0, _) => write!(out, "must not have {} in attr_mask", names(extra)),
            _ => write!(out, "needs {} in attr_mask, and must not have {}", names(missing), names(extra)),
        });
        because!("from {state}, this {kind} QP {faults}.");
    }

    let given = |bit: u32| mask & bit != 0;
    if given(IBV_QP_CUR_STATE) && wanted.cur_qp_state != from {
        because!("cur_qp_state is {}, but it is in {state}.", STATES.of(wanted.cur_qp_state));
    }
    let number = if given(IBV_QP_PORT) { wanted.port_num } else { own_port.max(1) };
    let Ok(port) = device.kernel.query_port(number) else {
        return path::no_port(device, format_args!("{subject}"), number);
    };
    if given(IBV_QP_AV) && wanted.ah_attr.port_num != number {
        because!("ah_attr.port_num is {}, but the QP is on port {number}.", wanted.ah_attr.port_num);
    }
    if given(IBV_QP_QKEY) && error.0 == libc::EPERM {
        because!(
            "Q_Key {:#x} has its top bit set, which takes CAP_NET_RAW. Choose one without.",
            wanted.qkey
        );
    }
    if given(IBV_QP_PATH_MTU) && !(IBV_MTU_256..=IBV_MTU_4096).contains(&wanted.path_mtu) {
        because!("path_mtu is {}. It takes a constant from IBV_MTU_256 to IBV_MTU_4096.", wanted.path_mtu);
    }
    let limits = device.kernel.query_device(Default::default()).map(|answer| answer.base);
    let (issued, served) =
        limits.map_or((!0, !0), |limits| (limits.max_qp_init_rd_atom, limits.max_qp_rd_atom));
    for (bit, field, value, most) in [
        (IBV_QP_PKEY_INDEX, "pkey_index", wanted.pkey_index, u32::from(port.pkey_tbl_len).saturating_sub(1)),
        (IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", wanted.max_rd_atomic.into(), issued),
        (IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", wanted.max_dest_rd_atomic.into(), served),
        (IBV_QP_TIMEOUT, "timeout", wanted.timeout.into(), 31),
        (IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", wanted.min_rnr_timer.into(), 31),
        (IBV_QP_RETRY_CNT, "retry_cnt", wanted.retry_cnt.into(), 7),
        (IBV_QP_RNR_RETRY, "rnr_retry", wanted.rnr_retry.into(), 7),
    ] {
        if given(bit) && u32::from(value) > most {
            because!("{field} is {value}, and the maximum is {most}.");
        }
    }
    // Only some drivers mind this, so it is the last suspect.
    if given(IBV_QP_PATH_MTU) && wanted.path_mtu > port.active_mtu {
        because!("{}", mtu_above_port(wanted.path_mtu, &port));
    }
    if change.new_state() == Some(IBV_QPS_SQD) {
        because!("the call is in order, but not every kernel driver has this state.");
    }
    error
}

/// A sentence on a path MTU that the port cannot carry.
pub(super) fn mtu_above_port(path_mtu: ibv_mtu, port: &ibv_port_attr) -> impl Display {
    let (path, active) = (mtu_bytes(path_mtu), mtu_bytes(port.active_mtu));
    fmt::from_fn(move |out| {
        write!(
            out,
            "path_mtu is {path}, but the port's active MTU is {active}. Use IBV_MTU_{active}, or raise the MTU \
             of the network interfaces and switches."
        )
    })
}
