//! Why `ibv_modify_qp` was refused.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};

use ferroce_verbs_abi::*;

use super::names::{ATTRIBUTES, QP_TYPES, STATES, mtu_bytes};
use super::{Moment, path};
use crate::device::Device;
use crate::report::{QpChange, QpIdentity, last};
use crate::{Error, refuse};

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

/// Hashes the attributes that may be a cause. Those that differ from peer to peer are not.
pub fn hash_cause(wanted: &ibv_qp_attr, mask: u32, key: &mut impl Hasher) {
    let values = [
        (IBV_QP_STATE, wanted.qp_state),
        (IBV_QP_CUR_STATE, wanted.cur_qp_state),
        (IBV_QP_PORT, wanted.port_num.into()),
        (IBV_QP_PATH_MTU, wanted.path_mtu),
    ];
    let all = values.into_iter().chain(capped(wanted, [0; 3]).map(|(bit, _, value, _)| (bit, value)));
    all.filter(|(bit, _)| mask & bit != 0).for_each(|(_, value)| value.hash(key));
    if mask & IBV_QP_AV != 0 {
        path::hash_cause(&wanted.ah_attr, key);
    }
}

/// The attributes that have a maximum: the bit, the name, the value and that maximum.
fn capped(wanted: &ibv_qp_attr, [pkeys, issued, served]: [u32; 3]) -> [(u32, &'static str, u32, u32); 7] {
    [
        (IBV_QP_PKEY_INDEX, "pkey_index", wanted.pkey_index.into(), pkeys.saturating_sub(1)),
        (IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", wanted.max_rd_atomic.into(), issued),
        (IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", wanted.max_dest_rd_atomic.into(), served),
        (IBV_QP_TIMEOUT, "timeout", wanted.timeout.into(), 31),
        (IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", wanted.min_rnr_timer.into(), 31),
        (IBV_QP_RETRY_CNT, "retry_cnt", wanted.retry_cnt.into(), 7),
        (IBV_QP_RNR_RETRY, "rnr_retry", wanted.rnr_retry.into(), 7),
    ]
}

/// Explains the kernel's refusal. `known_state` is the one that the program last set or was told of.
pub(super) fn explain(
    device: &Device,
    (qp, known_state): (QpIdentity, ibv_qp_state),
    (wanted, mask): (&ibv_qp_attr, u32),
    error: Error,
    moment: Moment,
) {
    let new_state = (mask & IBV_QP_STATE != 0).then_some(wanted.qp_state);
    let change = QpChange { qpn: qp.number, new_state };
    if mask & IBV_QP_AV != 0 {
        path::explain(device, Some(change), &wanted.ah_attr, error);
    }
    if last::is_pending() || !matches!(error.0, libc::EINVAL | libc::EPERM | libc::EOPNOTSUPP) {
        return;
    }
    let exists = moment == Moment::AtOnce || device.registry.lock().has_qp(qp.handle, qp.number);
    let now = exists.then(|| device.kernel.query_qp(qp.handle, IBV_QP_STATE | IBV_QP_PORT).ok()).flatten();
    let own_port = now.map_or(0, |(now, _)| now.port_num);
    let from = now.filter(|_| moment == Moment::AtOnce).map_or(known_state, |(now, _)| now.qp_state);
    let (state, kind) = (STATES.of(from), QP_TYPES.of(qp.qp_type));
    macro_rules! because {
        ($($why:tt)+) => {{
            refuse!(device, error.0, "{change}: {}", format_args!($($why)+));
            return;
        }};
    }

    let Some((required, allowed)) = masks(from, new_state.unwrap_or(from), qp.qp_type) else {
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
        return path::no_port(device, Some(change), number);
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
    for (bit, field, value, most) in capped(wanted, [port.pkey_tbl_len.into(), issued, served]) {
        if given(bit) && value > most {
            because!("{field} is {value}, and the maximum is {most}.");
        }
    }
    // Only some drivers mind this, so it is the last suspect.
    if given(IBV_QP_PATH_MTU) && wanted.path_mtu > port.active_mtu {
        because!("{}", mtu_above_port(wanted.path_mtu, &port));
    }
    if new_state == Some(IBV_QPS_SQD) {
        because!("the call is in order, but not every kernel driver has this state.");
    }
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
