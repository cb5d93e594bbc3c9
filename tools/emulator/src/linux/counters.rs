//! The names under which Linux and its drivers show a port's counters.

use ferroce_kernel_abi::uverbs::{RDMA_DRIVER_MLX4, RDMA_DRIVER_MLX5};

use crate::fabric::{Counter, Device, Port};

/// The counters of faults that an emulated link never has.
const ALWAYS_ZERO: [&str; 12] = [
    "VL15_dropped",
    "excessive_buffer_overrun_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_constraint_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
    "port_xmit_wait",
    "symbol_error",
];

/// From hw/mlx5/counters.c.
const MLX5: &[(&str, Counter)] = &[
    ("rx_write_requests", Counter::RxWrites),
    ("rx_read_requests", Counter::RxReads),
    ("rx_atomic_requests", Counter::RxAtomics),
    ("out_of_buffer", Counter::OutOfBuffer),
    ("rnr_nak_retry_err", Counter::RnrNaksReceived),
    ("local_ack_timeout_err", Counter::AckTimeouts),
    ("resp_local_length_error", Counter::ReceiveLengthErrors),
    ("resp_cqe_error", Counter::ReceiveErrors),
    ("req_cqe_error", Counter::SendErrors),
    ("req_remote_invalid_request", Counter::RemoteInvalidRequests),
    ("req_remote_access_errors", Counter::RemoteAccessErrors),
    ("resp_cqe_flush_error", Counter::ReceiveFlushes),
    ("req_cqe_flush_error", Counter::SendFlushes),
    ("req_transport_retries_exceeded", Counter::RetriesExceeded),
    ("req_rnr_retries_exceeded", Counter::RnrRetriesExceeded),
];

/// From hw/mlx4/main.c.
const MLX4: &[(&str, Counter)] = &[
    ("rq_num_lle", Counter::ReceiveLengthErrors),
    ("rq_num_wrfe", Counter::ReceiveFlushes),
    ("sq_num_wrfe", Counter::SendFlushes),
    ("sq_num_rire", Counter::RemoteInvalidRequests),
    ("sq_num_rae", Counter::RemoteAccessErrors),
    ("sq_num_tree", Counter::RetriesExceeded),
    ("sq_num_rree", Counter::RnrRetriesExceeded),
    ("rq_num_rnr", Counter::OutOfBuffer),
    ("sq_num_rnr", Counter::RnrNaksReceived),
    ("sq_num_to", Counter::AckTimeouts),
];

/// From hw/hns/hns_roce_main.c.
const HNS: &[(&str, Counter)] = &[("rx_pkt", Counter::RxPackets), ("tx_pkt", Counter::TxPackets)];

/// The `counters` of core/sysfs.c, in which data is counted in units of four bytes.
pub fn standard(port: &Port) -> Vec<(&'static str, u64)> {
    let live = [
        ("link_downed", port.counter(Counter::LinkDowned)),
        ("port_rcv_data", port.counter(Counter::RxBytes) / 4),
        ("port_rcv_packets", port.counter(Counter::RxPackets)),
        ("port_xmit_data", port.counter(Counter::TxBytes) / 4),
        ("port_xmit_packets", port.counter(Counter::TxPackets)),
    ];
    live.into_iter().chain(ALWAYS_ZERO.map(|name| (name, 0))).collect()
}

/// Those of the driver's `hw_counters` that the emulator keeps.
pub fn of_driver(device: &Device, port: &Port) -> Vec<(&'static str, u64)> {
    let names = match device.model().identity().driver_id {
        RDMA_DRIVER_MLX5 => MLX5,
        RDMA_DRIVER_MLX4 => MLX4,
        _ => HNS,
    };
    names.iter().map(|&(name, counter)| (name, port.counter(counter))).collect()
}
