//! What ferroce leaves out. Each call is a valid one, and all that is asked of it is to be refused.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Feature, has_flag, present, row};

pub const ROWS: &[Feature] = &[
    row("Raw packet QPs", raw_packet).offered_if(|device| {
        device.raw_packet_caps != 0 || has_flag(device, IBV_DEVICE_RAW_MULTI | IBV_DEVICE_RAW_IP_CSUM)
    }),
    row("Flow steering", flow).offered_if(|device| has_flag(device, IBV_DEVICE_MANAGED_FLOW_STEERING)),
    row("Work queues", work_queue).offered_if(|device| device.max_wq_type_rq > 0),
    row("Receive-side scaling", scaling).offered_if(|device| device.rss_caps.supported_qpts != 0),
    row("Tag matching", tag_matching).offered_if(|device| device.tm_caps.max_num_tags > 0),
    row("Flow counters", counters),
    row("DEVX", devx),
];

fn made<T>(object: *mut T) -> io::Result<()> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn raw_packet(fixture: &Fixture) -> io::Result<()> {
    fixture.pd.create_qp(&fixture.spec(IBV_QPT_RAW_PACKET)).map(drop)
}

fn flow(fixture: &Fixture) -> io::Result<()> {
    let qp = fixture.pd.create_qp(&fixture.spec(IBV_QPT_RC))?;
    let size = size_of::<ibv_flow_attr>() as u16;
    let mut rule = ibv_flow_attr { type_: IBV_FLOW_ATTR_ALL_DEFAULT, size, port: 1, ..Default::default() };
    // SAFETY: a live QP, and a rule without specifications.
    made(unsafe { present(fixture.context.extended().ibv_create_flow)?(qp.raw(), &mut rule) })
}

fn work_queue(fixture: &Fixture) -> io::Result<()> {
    let (pd, cq) = (fixture.pd.raw(), fixture.send_cq.raw());
    let mut wanted = ibv_wq_init_attr { max_wr: 4, max_sge: 1, pd, cq, ..Default::default() };
    // SAFETY: live objects.
    made(unsafe { present(fixture.context.extended().create_wq)?(fixture.context.raw(), &mut wanted) })
}

/// The table needs a work queue. ferroce refuses before it reads the table, and stock is asked for the work queue.
fn scaling(fixture: &Fixture) -> io::Result<()> {
    if !fixture.context.is_ferroce() {
        return work_queue(fixture);
    }
    let mut wanted = ibv_rwq_ind_table_init_attr { ind_tbl: &mut null_mut(), ..Default::default() };
    // SAFETY: a live context.
    made(unsafe {
        present(fixture.context.extended().create_rwq_ind_table)?(fixture.context.raw(), &mut wanted)
    })
}

fn tag_matching(fixture: &Fixture) -> io::Result<()> {
    let mut wanted = ibv_srq_init_attr_ex {
        attr: ibv_srq_attr { max_wr: 64, max_sge: 1, srq_limit: 0 },
        comp_mask: IBV_SRQ_INIT_ATTR_TYPE
            | IBV_SRQ_INIT_ATTR_PD
            | IBV_SRQ_INIT_ATTR_CQ
            | IBV_SRQ_INIT_ATTR_TM,
        srq_type: IBV_SRQT_TM,
        pd: fixture.pd.raw(),
        cq: fixture.send_cq.raw(),
        tm_cap: ibv_tm_cap { max_num_tags: 4, max_ops: 4 },
        ..Default::default()
    };
    // SAFETY: live objects.
    made(unsafe { present(fixture.context.extended().create_srq_ex)?(fixture.context.raw(), &mut wanted) })
}

fn counters(fixture: &Fixture) -> io::Result<()> {
    let create = present(fixture.context.extended().create_counters)?;
    // SAFETY: a live context.
    made(unsafe { create(fixture.context.raw(), &mut Default::default()) })
}

fn devx(fixture: &Fixture) -> io::Result<()> {
    /// `struct mlx5dv_context_attr`, with `MLX5DV_CONTEXT_FLAGS_DEVX`.
    const WITH_DEVX: [u64; 2] = [1, 0];
    // SAFETY: these are the library's name and the prototypes in mlx5dv.h. A context keeps its device.
    unsafe {
        assert!(!libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null());
        let find = |name| symbol(name).expect("a function of libmlx5").as_ptr();
        let is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool =
            std::mem::transmute::<*mut c_void, _>(find(c"mlx5dv_is_supported"));
        let open: unsafe extern "C" fn(*mut ibv_device, &[u64; 2]) -> *mut ibv_context =
            std::mem::transmute::<*mut c_void, _>(find(c"mlx5dv_open_device"));
        let device = (*fixture.context.raw()).device;
        assert!(
            !(fixture.context.is_ferroce() && is_supported(device)),
            "libmlx5 takes the device for its own"
        );
        made(open(device, &WITH_DEVX))
    }
}
