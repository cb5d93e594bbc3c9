//! The core's `ioctl` methods and their attributes (core/uverbs_std_types*.c).

use ferroce_kernel_abi::uverbs::*;

use super::{Attribute as A, AttributeType, Call, Method, cq, device, keys, qp, srq, write};
use crate::Result;
use crate::fabric::Linux;
use crate::linux::driver::Driver;

const DRIVER_IN: A = A::new(UVERBS_ATTR_UHW_IN, AttributeType::Input(0, usize::MAX)).optional();
const DRIVER_OUT: A = A::output_from(UVERBS_ATTR_UHW_OUT, 0).optional();
const CAPACITY: usize = size_of::<ib_uverbs_qp_cap>();

/// Every method that destroys has its handle as attribute 0, and its response, if any, as 1.
const HANDLE: u32 = 0;
const RESPONSE: u32 = 1;

const fn destroying(object: u32, id: u32) -> Method {
    Method::new(object, id, destroy, &const { [A::object(HANDLE)] })
}

fn destroy(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let (kind, handle) = (call.arguments.object, call.arguments.need_handle(HANDLE)?);
    let events = call.destroy(driver, kind, handle)?;
    if kind == UVERBS_OBJECT_CQ {
        call.arguments.put(RESPONSE, &events);
    } else {
        call.arguments.put(RESPONSE, &events.async_events_reported);
    }
    Ok(())
}

#[rustfmt::skip]
pub(super) static METHODS: &[Method] = &[
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, write::invoke, &[
        A::input(UVERBS_ATTR_WRITE_CMD, 8),
        A::new(UVERBS_ATTR_CORE_IN, AttributeType::Input(4, usize::MAX)).optional(),
        A::output_from(UVERBS_ATTR_CORE_OUT, 0).optional(),
        DRIVER_IN, DRIVER_OUT,
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, device::describe_context, &[
        A::output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, 4).optional(),
        A::output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, 8).optional(),
        DRIVER_IN, DRIVER_OUT,
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, device::query_context, &[
        A::output(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS, 4).optional(),
        A::output(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT, 8).optional(),
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INFO_HANDLES, device::list_handles, &[
        A::input(UVERBS_ATTR_INFO_OBJECT_ID, 8),
        A::output(UVERBS_ATTR_INFO_TOTAL_HANDLES, 4).optional(),
        A::output_from(UVERBS_ATTR_INFO_HANDLES_LIST, 4).optional(),
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, device::query_port_method, &[
        A::input(UVERBS_ATTR_QUERY_PORT_PORT_NUM, 8),
        A::output_from(UVERBS_ATTR_QUERY_PORT_RESP, size_of::<ib_uverbs_query_port_resp_ex>()),
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, device::query_gid_table, &[
        A::input(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, 8),
        A::flags(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS),
        A::output_from(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, 0),
        A::output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, 8),
    ]),
    Method::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, device::query_gid_entry, &[
        A::input(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, 8),
        A::input(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, 8),
        A::new(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, AttributeType::Input(4, 8)),
        A::output_from(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, size_of::<ib_uverbs_gid_entry>()),
    ]),
    Method::new(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, device::alloc_async_events, &[
        A::created(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE),
    ]),

    Method::new(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, cq::create_method, &[
        A::created(UVERBS_ATTR_CREATE_CQ_HANDLE),
        A::input(UVERBS_ATTR_CREATE_CQ_CQE, 4),
        A::input(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, 8),
        A::object(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).optional(),
        A::input(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, 4),
        A::flags(UVERBS_ATTR_CREATE_CQ_FLAGS),
        A::output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, 4),
        A::object(UVERBS_ATTR_CREATE_CQ_EVENT_FD).optional(),
        DRIVER_IN, DRIVER_OUT,
    ]),
    Method::new(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY, destroy, &[A::object(HANDLE), A::output(RESPONSE, 8)]),

    Method::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, qp::create_method, &[
        A::created(UVERBS_ATTR_CREATE_QP_HANDLE),
        A::object(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_PD_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE).optional(),
        A::input(UVERBS_ATTR_CREATE_QP_USER_HANDLE, 8),
        A::new(UVERBS_ATTR_CREATE_QP_CAP, AttributeType::Structure(CAPACITY, CAPACITY)),
        A::input(UVERBS_ATTR_CREATE_QP_TYPE, 8),
        A::flags(UVERBS_ATTR_CREATE_QP_FLAGS),
        A::input(UVERBS_ATTR_CREATE_QP_SOURCE_QPN, 4).optional(),
        A::object(UVERBS_ATTR_CREATE_QP_EVENT_FD).optional(),
        A::output_from(UVERBS_ATTR_CREATE_QP_RESP_CAP, CAPACITY),
        A::output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, 4),
        DRIVER_IN, DRIVER_OUT,
    ]),
    Method::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY, destroy, &[A::object(HANDLE), A::output(RESPONSE, 4)]),

    Method::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE, srq::create_method, &[
        A::created(UVERBS_ATTR_CREATE_SRQ_HANDLE),
        A::object(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE),
        A::input(UVERBS_ATTR_CREATE_SRQ_TYPE, 8),
        A::input(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, 8),
        A::input(UVERBS_ATTR_CREATE_SRQ_MAX_WR, 4),
        A::input(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, 4),
        A::input(UVERBS_ATTR_CREATE_SRQ_LIMIT, 4),
        A::object(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE).optional(),
        A::object(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE).optional(),
        A::input(UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS, 4).optional(),
        A::object(UVERBS_ATTR_CREATE_SRQ_EVENT_FD).optional(),
        A::output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, 4),
        A::output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, 4),
        A::output(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, 4).optional(),
        DRIVER_IN, DRIVER_OUT,
    ]),
    Method::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY, destroy, &[A::object(HANDLE), A::output(RESPONSE, 4)]),

    Method::new(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC, keys::alloc_device_memory, &[
        A::created(UVERBS_ATTR_ALLOC_DM_HANDLE),
        A::input(UVERBS_ATTR_ALLOC_DM_LENGTH, 8),
        A::input(UVERBS_ATTR_ALLOC_DM_ALIGNMENT, 4),
    ]),
    Method::new(UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG, keys::register_device_memory, &[
        A::created(UVERBS_ATTR_REG_DM_MR_HANDLE),
        A::input(UVERBS_ATTR_REG_DM_MR_OFFSET, 8),
        A::input(UVERBS_ATTR_REG_DM_MR_LENGTH, 8),
        A::object(UVERBS_ATTR_REG_DM_MR_PD_HANDLE),
        A::flags(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS),
        A::object(UVERBS_ATTR_REG_DM_MR_DM_HANDLE),
        A::output(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, 4),
        A::output(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, 4),
    ]),
    Method::new(UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR, keys::advise, &[
        A::object(UVERBS_ATTR_ADVISE_MR_PD_HANDLE),
        A::input(UVERBS_ATTR_ADVISE_MR_ADVICE, 8),
        A::new(UVERBS_ATTR_ADVISE_MR_FLAGS, AttributeType::Input(4, 8)),
        A::new(UVERBS_ATTR_ADVISE_MR_SGE_LIST, AttributeType::Input(size_of::<ib_uverbs_sge>(), usize::MAX)),
    ]),
    Method::new(UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR, keys::query, &[
        A::object(UVERBS_ATTR_QUERY_MR_HANDLE),
        A::output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, 4),
        A::output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, 4),
        A::output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, 8),
        A::output(UVERBS_ATTR_QUERY_MR_RESP_IOVA, 8).optional(),
    ]),
    Method::new(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, keys::register_dma_buffer, &[
        A::created(UVERBS_ATTR_REG_DMABUF_MR_HANDLE),
        A::object(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE),
        A::input(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, 8),
        A::input(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, 8),
        A::input(UVERBS_ATTR_REG_DMABUF_MR_IOVA, 8),
        A::input(UVERBS_ATTR_REG_DMABUF_MR_FD, 4),
        A::flags(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS),
        A::output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, 4),
        A::output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, 4),
    ]).since(Linux::V6_1),

    destroying(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY),
    destroying(UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY),
    destroying(UVERBS_OBJECT_MW, UVERBS_METHOD_MW_DESTROY),
    destroying(UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY),
    destroying(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE),
    destroying(UVERBS_OBJECT_XRCD, UVERBS_METHOD_XRCD_DESTROY),
];
