//! Commands about queue pairs.

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs_abi::*;

use super::{DriverData, Kernel, Kind, Owned, extended};
use crate::{Result, ffi};

/// The parts of a new QP that no driver has a say in.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct CreateQp {
    pub kernel: &'static Kernel,
    /// The address of the `ibv_qp`, which events carry.
    pub user_handle: u64,
    pub kind: ibv_qp_type,
    pub pd: Option<u32>,
    pub xrcd: Option<u32>,
    pub send_cq: Option<u32>,
    pub receive_cq: Option<u32>,
    pub srq: Option<u32>,
    /// `IB_UVERBS_QP_CREATE_*` bits.
    pub flags: u32,
    /// The file for asynchronous events.
    pub events: RawFd,
}

/// What the kernel made.
#[allow(missing_docs)]
pub struct CreatedQp {
    pub object: Owned,
    pub number: u32,
    pub sizes: ibv_qp_cap,
}

impl CreateQp {
    /// Makes a QP.
    pub(crate) fn submit(&self, sizes: ibv_qp_cap, driver: DriverData<'_>) -> Result<CreatedQp> {
        let wanted = convert!(sizes => ib_uverbs_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        });
        let (mut granted, mut number) = (ib_uverbs_qp_cap::default(), 0);
        let mut method = self.kernel.method(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE);
        method
            .object(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE, self.xrcd)
            .object(UVERBS_ATTR_CREATE_QP_PD_HANDLE, self.pd)
            .object(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, self.srq)
            .object(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, self.send_cq)
            .object(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, self.receive_cq)
            .value(UVERBS_ATTR_CREATE_QP_USER_HANDLE, self.user_handle)
            .input(UVERBS_ATTR_CREATE_QP_CAP, &wanted)
            .value(UVERBS_ATTR_CREATE_QP_TYPE, u64::from(self.kind))
            .file(UVERBS_ATTR_CREATE_QP_EVENT_FD, self.events)
            .output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &mut granted)
            .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &mut number)
            .driver(driver);
        if self.flags != 0 {
            method.value(UVERBS_ATTR_CREATE_QP_FLAGS, self.flags);
        }
        let handle = method.create(UVERBS_ATTR_CREATE_QP_HANDLE)?;
        let sizes = convert!(granted => ibv_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        });
        Ok(CreatedQp { object: self.kernel.own(Kind::QP, handle), number, sizes })
    }
}

/// A change of a QP's attributes.
pub struct ModifyQp<'a> {
    /// Where to send the command.
    pub kernel: &'a Kernel,
    /// The QP.
    pub handle: u32,
    /// The new values.
    pub attributes: &'a ibv_qp_attr,
    /// Which of them count. The program need not have initialised the others.
    pub mask: u32,
}

impl ModifyQp<'_> {
    /// The state that the QP is to go to.
    pub(crate) fn new_state(&self) -> Option<ibv_qp_state> {
        (self.mask & IBV_QP_STATE != 0).then_some(self.attributes.qp_state)
    }

    /// Makes the change.
    pub(crate) fn submit(&self, driver: DriverData<'_>) -> Result<()> {
        let Self { attributes, mask, .. } = *self;
        let mut base = ib_uverbs_modify_qp { qp_handle: self.handle, attr_mask: mask, ..Default::default() };
        macro_rules! copy {
            ($($bit:ident: $($field:ident)+,)*) => {$(
                if mask & $bit != 0 {
                    $(base.$field = attributes.$field as _;)+
                }
            )*};
        }
        copy! {
            IBV_QP_STATE: qp_state,
            IBV_QP_CUR_STATE: cur_qp_state,
            IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify,
            IBV_QP_ACCESS_FLAGS: qp_access_flags,
            IBV_QP_PKEY_INDEX: pkey_index,
            IBV_QP_PORT: port_num,
            IBV_QP_QKEY: qkey,
            IBV_QP_PATH_MTU: path_mtu,
            IBV_QP_TIMEOUT: timeout,
            IBV_QP_RETRY_CNT: retry_cnt,
            IBV_QP_RNR_RETRY: rnr_retry,
            IBV_QP_RQ_PSN: rq_psn,
            IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
            IBV_QP_ALT_PATH: alt_pkey_index alt_port_num alt_timeout,
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
            IBV_QP_SQ_PSN: sq_psn,
            IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
            IBV_QP_PATH_MIG_STATE: path_mig_state,
            IBV_QP_DEST_QPN: dest_qp_num,
        }
        if mask & IBV_QP_AV != 0 {
            base.dest = path_for_kernel(&attributes.ah_attr);
        }
        if mask & IBV_QP_ALT_PATH != 0 {
            base.alt_dest = path_for_kernel(&attributes.alt_ah_attr);
        }
        if mask & IBV_QP_RATE_LIMIT == 0 && driver.is_empty() {
            return self.kernel.command(IB_USER_VERBS_CMD_MODIFY_QP, &base, driver);
        }
        // Programs built before `rate_limit` existed pass a structure that ends ahead of it.
        let rate_limit = if mask & IBV_QP_RATE_LIMIT != 0 { attributes.rate_limit } else { 0 };
        let request = ib_uverbs_ex_modify_qp { base, rate_limit, reserved: 0 };
        self.kernel
            .command::<ib_uverbs_ex_modify_qp_resp>(
                extended(IB_USER_VERBS_EX_CMD_MODIFY_QP),
                &request,
                driver,
            )
            .map(drop)
    }
}

fn path_for_kernel(path: &ibv_ah_attr) -> ib_uverbs_qp_dest {
    convert!(path => ib_uverbs_qp_dest {
        dlid, sl, src_path_bits, static_rate, is_global, port_num;
        dgid: ffi::dgid(&path.grh),
        flow_label: path.grh.flow_label,
        sgid_index: path.grh.sgid_index,
        hop_limit: path.grh.hop_limit,
        traffic_class: path.grh.traffic_class,
    })
}

fn path_from_kernel(path: &ib_uverbs_qp_dest) -> ibv_ah_attr {
    let grh = convert!(path => ibv_global_route {
        flow_label, sgid_index, hop_limit, traffic_class;
        dgid: ibv_gid { raw: path.dgid },
    });
    convert!(path => ibv_ah_attr { dlid, sl, src_path_bits, static_rate, is_global, port_num; grh: grh, })
}

impl Kernel {
    /// Opens an XRC target QP that is in `xrcd` already.
    pub(crate) fn open_qp(&self, user_handle: u64, xrcd: u32, number: u32, kind: ibv_qp_type) -> Result<u32> {
        let request = ib_uverbs_open_qp {
            user_handle,
            pd_handle: xrcd,
            qpn: number,
            qp_type: kind as u8,
            ..Default::default()
        };
        self.command(IB_USER_VERBS_CMD_OPEN_QP, &request, DriverData::default())
            .map(|answer: ib_uverbs_create_qp_resp| answer.qp_handle)
    }

    /// A QP's attributes, and whether it signals every request.
    pub(crate) fn query_qp(&self, handle: u32, mask: u32) -> Result<(ibv_qp_attr, bool)> {
        let request = ib_uverbs_query_qp { qp_handle: handle, attr_mask: mask, ..Default::default() };
        let answer: ib_uverbs_query_qp_resp =
            self.command(IB_USER_VERBS_CMD_QUERY_QP, &request, DriverData::default())?;
        let attributes = convert!(answer => ibv_qp_attr {
            qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags,
            pkey_index, alt_pkey_index, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num,
            timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
            cap: convert!(answer => ibv_qp_cap {
                max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            }),
            ah_attr: path_from_kernel(&answer.dest),
            alt_ah_attr: path_from_kernel(&answer.alt_dest),
        });
        Ok((attributes, answer.sq_sig_all != 0))
    }

    /// Makes a QP join a multicast group, or leave it.
    pub(crate) fn set_multicast(&self, handle: u32, gid: [u8; 16], lid: u16, member: bool) -> Result<()> {
        // The two commands have the same layout.
        let request = ib_uverbs_attach_mcast { gid, qp_handle: handle, mlid: lid, ..Default::default() };
        let number = if member { IB_USER_VERBS_CMD_ATTACH_MCAST } else { IB_USER_VERBS_CMD_DETACH_MCAST };
        self.command(number, &request, DriverData::default())
    }

    /// Posts an empty list, which is the doorbell of a device that lives in the kernel.
    pub(crate) fn post_send(&self, handle: u32) -> Result<()> {
        let wqe_size = size_of::<ibv_send_wr>() as u32;
        let request = ib_uverbs_post_send { qp_handle: handle, wqe_size, ..Default::default() };
        self.command::<ib_uverbs_post_send_resp>(IB_USER_VERBS_CMD_POST_SEND, &request, DriverData::default())
            .map(drop)
    }
}
