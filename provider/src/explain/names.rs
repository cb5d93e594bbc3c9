//! The constants of `verbs.h`, as programmers know them.

use std::fmt::{self, Display};

use ferroce_verbs_abi::*;

/// The names of consecutive values from 0, separated by commas. `-` is a value without one.
#[derive(Clone, Copy)]
pub struct Names(&'static str);

pub const STATES: Names = Names("RESET,INIT,RTR,RTS,SQD,SQE,ERR");
pub const QP_TYPES: Names = Names("-,-,RC,UC,UD,-,-,-,raw packet,XRC send,XRC receive");
pub const OPCODES: Names = Names(
    "RDMA_WRITE,RDMA_WRITE_WITH_IMM,SEND,SEND_WITH_IMM,RDMA_READ,ATOMIC_CMP_AND_SWP,ATOMIC_FETCH_AND_ADD,\
     LOCAL_INV,BIND_MW,SEND_WITH_INV,TSO,DRIVER1,-,-,FLUSH,ATOMIC_WRITE",
);
/// By bit.
pub const ATTRIBUTES: Names = Names(
    "STATE,CUR_STATE,EN_SQD_ASYNC_NOTIFY,ACCESS_FLAGS,PKEY_INDEX,PORT,QKEY,AV,PATH_MTU,TIMEOUT,RETRY_CNT,\
     RNR_RETRY,RQ_PSN,MAX_QP_RD_ATOMIC,ALT_PATH,MIN_RNR_TIMER,SQ_PSN,MAX_DEST_RD_ATOMIC,PATH_MIG_STATE,CAP,\
     DEST_QPN,-,-,-,-,RATE_LIMIT",
);
/// By bit.
pub const ACCESS: Names = Names(
    "LOCAL_WRITE,REMOTE_WRITE,REMOTE_READ,REMOTE_ATOMIC,MW_BIND,ZERO_BASED,ON_DEMAND,HUGETLB,FLUSH_GLOBAL,\
     FLUSH_PERSISTENT,-,-,-,-,-,-,-,-,-,-,RELAXED_ORDERING",
);
pub const STATUSES: Names = Names(
    "success,local length error,local QP operation error,local EE context operation error,\
     local protection error,flushed,memory window bind error,bad response error,local access error,\
     remote invalid request error,remote access error,remote operation error,transport retry counter exceeded,\
     RNR retry counter exceeded,local RDD violation error,remote invalid RD request,aborted error,\
     invalid EE context number,invalid EE context state,fatal error,response timeout error,general error",
);

impl Names {
    fn get(self, value: u32) -> Option<&'static str> {
        self.0.split(',').nth(value as usize).filter(|name| *name != "-")
    }

    /// The value's name, or else its number.
    pub fn of(self, value: u32) -> impl Display {
        fmt::from_fn(move |out| match self.get(value) {
            Some(name) => out.write_str(name),
            None => write!(out, "{value}"),
        })
    }

    /// A set of bits as C would write it.
    pub fn bits(self, prefix: &'static str, bits: u32) -> impl Display {
        fmt::from_fn(move |out| {
            for (position, bit) in (0..u32::BITS).filter(|bit| bits >> bit & 1 != 0).enumerate() {
                out.write_str(if position == 0 { "" } else { " | " })?;
                match self.get(bit) {
                    Some(name) => write!(out, "{prefix}{name}")?,
                    None => write!(out, "{:#x}", 1u32 << bit)?,
                }
            }
            if bits == 0 { out.write_str("0") } else { Ok(()) }
        })
    }
}

/// The bytes of an `IBV_MTU_*`.
pub fn mtu_bytes(mtu: ibv_mtu) -> u32 {
    128 << mtu.min(IBV_MTU_4096)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_name_of_each_list_has_its_value() {
        assert_eq!(STATES.get(IBV_QPS_ERR), Some("ERR"));
        assert_eq!(QP_TYPES.get(IBV_QPT_XRC_RECV), Some("XRC receive"));
        assert_eq!(OPCODES.get(IBV_WR_ATOMIC_WRITE), Some("ATOMIC_WRITE"));
        assert_eq!(STATUSES.get(IBV_WC_GENERAL_ERR), Some("general error"));
        assert_eq!(ACCESS.bits("", IBV_ACCESS_RELAXED_ORDERING).to_string(), "RELAXED_ORDERING");
        let mask = IBV_QP_DEST_QPN | 1 << 21 | IBV_QP_RATE_LIMIT;
        assert_eq!(ATTRIBUTES.bits("QP_", mask).to_string(), "QP_DEST_QPN | 0x200000 | QP_RATE_LIMIT");
    }
}
