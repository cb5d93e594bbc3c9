//! An rdma_cm event, on its way to the process that owns the id.

use ferroce_kernel_abi::rdma_cm::{rdma_ucm_ece, rdma_ucm_event_resp};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::Errno;

/// `enum rdma_cm_event_type`.
#[derive(Clone, Copy)]
pub(crate) enum CmEventType {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    AddressChange = 14,
    TimeWaitExit = 15,
}

/// An event for the program.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct CmEvent {
    /// The id whose `events_reported` counts it. For a connection request, that is the listener.
    pub(crate) id: u32,
    pub(crate) response: rdma_ucm_event_resp,
}

impl CmEvent {
    pub fn new(kind: CmEventType) -> Self {
        Self { id: 0, response: rdma_ucm_event_resp { event: kind as u32, ..Default::default() } }
    }

    pub fn status(mut self, status: i32) -> Self {
        self.response.status = status;
        self
    }

    pub fn failed(self, error: Errno) -> Self {
        self.status(-error.raw_os_error())
    }

    pub fn ece(mut self, ece: rdma_ucm_ece) -> Self {
        self.response.ece = ece;
        self
    }

    pub fn with(mut self, parameters: &(impl IntoBytes + Immutable)) -> Self {
        self.response.param[..size_of_val(parameters)].copy_from_slice(parameters.as_bytes());
        self
    }

    /// Sets the event's own id: the new one of a connection request, or the number of a multicast group.
    pub fn about(mut self, number: u32) -> Self {
        self.response.id = number;
        self
    }

    pub(crate) fn is(&self, kind: CmEventType) -> bool {
        self.response.event == kind as u32
    }
}
