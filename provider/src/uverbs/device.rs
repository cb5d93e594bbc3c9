//! Commands about the device as a whole: its context, its ports, domains and address handles.

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs_abi::{ibv_ah_attr, ibv_port_attr};
use zerocopy::{FromBytes, IntoBytes};

use super::{DriverData, Kernel, extended};
use crate::{Result, ffi};

/// What the kernel says of a context, whatever the driver.
#[derive(Clone, Copy, Default)]
pub struct Session {
    /// How many completion vectors the device has.
    pub completion_vectors: u32,
    /// `IB_UVERBS_CORE_SUPPORT_*` bits.
    pub core_support: u64,
}

impl Kernel {
    /// Makes the file a context.
    pub(crate) fn get_context(&self, driver: DriverData<'_>) -> Result<Session> {
        let mut session = Session::default();
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)
            .output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &mut session.completion_vectors)
            .output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &mut session.core_support)
            .driver(driver)
            .call()?;
        Ok(session)
    }

    /// Asks about the context that the file is already. The driver answers in its attribute `id`.
    pub(crate) fn query_context(
        &self,
        id: u32,
        answer: &mut (impl FromBytes + IntoBytes),
    ) -> Result<Session> {
        let mut session = Session::default();
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT)
            .output(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS, &mut session.completion_vectors)
            .output(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT, &mut session.core_support)
            .output(id, answer)
            .call()?;
        Ok(session)
    }

    /// Opens a file for asynchronous events.
    pub fn open_events(&self) -> Result<RawFd> {
        self.method(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC)
            .create(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)
            .map(|file| file as RawFd)
    }

    /// The device's capabilities. Those that an older kernel does not know are zero.
    pub(crate) fn query_device(&self, driver: DriverData<'_>) -> Result<ib_uverbs_ex_query_device_resp> {
        self.command(
            extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE),
            &ib_uverbs_ex_query_device::default(),
            driver,
        )
        .or_else(|error| match error {
            // Up to Linux 5.10, a driver has the extended command only if it asks for it.
            crate::Error(libc::EOPNOTSUPP) => self
                .command(
                    IB_USER_VERBS_CMD_QUERY_DEVICE,
                    &ib_uverbs_query_device::default(),
                    DriverData::default(),
                )
                .map(|base: ib_uverbs_query_device_resp| ib_uverbs_ex_query_device_resp {
                    base,
                    device_cap_flags_ex: base.device_cap_flags.into(),
                    ..Default::default()
                }),
            other => Err(other),
        })
    }

    /// A port's attributes.
    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut answer = ib_uverbs_query_port_resp_ex::default();
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT)
            .value(UVERBS_ATTR_QUERY_PORT_PORT_NUM, u64::from(port))
            .output(UVERBS_ATTR_QUERY_PORT_RESP, &mut answer)
            .call()?;
        let port = answer.legacy_resp;
        Ok(convert!(port => ibv_port_attr {
            state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr,
            pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width,
            active_speed, phys_state, link_layer, flags;
            port_cap_flags2: answer.port_cap_flags2,
            active_speed_ex: answer.active_speed_ex,
        }))
    }

    /// A port's speed, in units of 100 Mb/s.
    pub fn query_port_speed(&self, port: u32) -> Result<u64> {
        let mut speed = 0u64;
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT_SPEED)
            .value(UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM, u64::from(port))
            .output(UVERBS_ATTR_QUERY_PORT_SPEED_RESP, &mut speed)
            .call()?;
        Ok(speed)
    }

    /// One entry of a port's GID table.
    pub(crate) fn query_gid(&self, port: u8, index: u32) -> Result<ib_uverbs_gid_entry> {
        let mut entry = ib_uverbs_gid_entry::default();
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, u64::from(port))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, u64::from(index))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0u32)
            .output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &mut entry)
            .call()?;
        Ok(entry)
    }

    /// The GID entries in use on all ports, and their number. More than fit are EINVAL.
    pub(crate) fn query_gid_table(&self, entries: &mut [ib_uverbs_gid_entry]) -> Result<usize> {
        let mut count = 0u64;
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)
            .value(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size_of::<ib_uverbs_gid_entry>() as u64)
            .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, entries)
            .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &mut count)
            .call()?;
        Ok(count as usize)
    }

    /// Makes a protection domain.
    pub(crate) fn alloc_pd(&self, driver: DriverData<'_>) -> Result<u32> {
        self.command(IB_USER_VERBS_CMD_ALLOC_PD, &ib_uverbs_alloc_pd::default(), driver)
            .map(|answer: ib_uverbs_alloc_pd_resp| answer.pd_handle)
    }

    /// Opens the XRC domain of a file, or with -1 a private one.
    pub(crate) fn open_xrcd(&self, file: RawFd, flags: i32) -> Result<u32> {
        let request = ib_uverbs_open_xrcd { fd: file as u32, oflags: flags as u32, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_OPEN_XRCD, &request, DriverData::default())
            .map(|answer: ib_uverbs_open_xrcd_resp| answer.xrcd_handle)
    }

    /// Makes an address handle. On RoCE this resolves the peer's MAC address, which may take seconds.
    pub(crate) fn create_ah(&self, pd: u32, address: &ibv_ah_attr, driver: DriverData<'_>) -> Result<u32> {
        let grh = convert!(address.grh => ib_uverbs_global_route {
            flow_label, sgid_index, hop_limit, traffic_class;
            dgid: ffi::dgid(&address.grh),
        });
        let attr = convert!(address => ib_uverbs_ah_attr {
            dlid, sl, src_path_bits, static_rate, is_global, port_num;
            grh: grh,
        });
        let request = ib_uverbs_create_ah { pd_handle: pd, attr, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_CREATE_AH, &request, driver)
            .map(|answer: ib_uverbs_create_ah_resp| answer.ah_handle)
    }
}
