//! Why a request completed with an error.

use ferroce_verbs_abi::{IBV_WC_WR_FLUSH_ERR, ibv_wc};

use super::{Level, report};
use crate::device::Device;

/// Explains an error completion. Flushes only follow another error, so they are passed over.
#[cold]
pub fn failed(device: &Device, completion: &ibv_wc) {
    if completion.status != IBV_WC_WR_FLUSH_ERR {
        let ibv_wc { qp_num, wr_id, status, vendor_err, .. } = completion;
        report(
            Level::Warn,
            &device.name,
            format_args!(
                "QP {qp_num:#x}: request {wr_id:#x} failed with status {status}, vendor code {vendor_err:#x}."
            ),
        );
    }
}

/// Explains a CQE that answers no request of ours.
#[cold]
pub fn unknown(device: &Device) {
    report(
        Level::Warn,
        &device.name,
        format_args!("a CQE names a QP or a request that this CQ does not serve."),
    );
}
