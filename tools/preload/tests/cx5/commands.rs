//! The kernel side refuses what Linux refuses, at the level of bytes.

use ferroce_emulator::fabric::Linux;
use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::*;
use libc::{EBUSY, EFAULT, EINVAL, ENOENT, ENOMEM, ENOSPC, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};
use zerocopy::IntoBytes;

use super::raw::*;
use super::*;

impl Raw {
    /// A context with static doorbell registers.
    pub fn with_context() -> Self {
        let (raw, request) =
            (Self::open(0), mlx5_ib_alloc_ucontext_req_v2 { total_num_bfregs: 4, ..Default::default() });
        raw.ask(IB_USER_VERBS_CMD_GET_CONTEXT, request.as_bytes(), 80).unwrap();
        raw
    }
}

fn attribute(id: u32, len: u16, data: u64) -> ib_uverbs_attr {
    ib_uverbs_attr {
        attr_id: id as u16,
        len,
        flags: UVERBS_ATTR_F_MANDATORY as u16,
        data,
        ..Default::default()
    }
}

#[test]
fn write_commands_are_checked() {
    let _bench = Bench::new();
    assert_eq!(Raw::open(0).ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8), Err(EINVAL), "before GET_CONTEXT");
    let devx = mlx5_ib_alloc_ucontext_req_v2 {
        total_num_bfregs: 4,
        flags: MLX5_IB_ALLOC_UCTX_DEVX,
        ..Default::default()
    };
    assert_eq!(Raw::open(0).ask(IB_USER_VERBS_CMD_GET_CONTEXT, devx.as_bytes(), 80), Err(EINVAL));
    let raw = Raw::with_context();
    assert_eq!(raw.ask(IB_USER_VERBS_CMD_QUERY_DEVICE, &[], 172), Err(ENOSPC));
    assert_eq!(raw.ask(IB_USER_VERBS_CMD_QUERY_DEVICE, &[1, 0, 0, 0], 176), Err(EOPNOTSUPP));
    assert_eq!(raw.write(IB_USER_VERBS_CMD_QUERY_DEVICE, &[8, 0, 0, 0, 0, 0, 0, 0], 176), Err(EFAULT));
    assert_eq!([raw.write(200, &[], 0), raw.write(1 << 8, &[], 0)], [Err(EOPNOTSUPP), Err(EINVAL)]);
    let pd = raw.ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8).unwrap()[0];
    assert_eq!(
        raw.write(IB_USER_VERBS_CMD_DEREG_MR, pd.as_bytes(), 0),
        Err(EINVAL),
        "a handle of another kind"
    );
    let window = raw.ask(IB_USER_VERBS_CMD_ALLOC_MW, [pd, 1].as_bytes(), 8).unwrap()[0];
    assert_eq!(raw.write(IB_USER_VERBS_CMD_DEALLOC_PD, pd.as_bytes(), 0), Err(EBUSY));
    raw.write(IB_USER_VERBS_CMD_DEALLOC_MW, window.as_bytes(), 0).unwrap();
    assert_eq!(
        [(); 2].map(|()| raw.write(IB_USER_VERBS_CMD_DEALLOC_PD, pd.as_bytes(), 0)),
        [Ok(()), Err(ENOENT)]
    );
}

#[test]
fn ioctl_attributes_are_checked() {
    let (_bench, raw, mut response) = (Bench::new(), Raw::with_context(), [0u8; 48]);
    let port = attribute(UVERBS_ATTR_QUERY_PORT_PORT_NUM, 8, 1);
    let out = attribute(UVERBS_ATTR_QUERY_PORT_RESP, 48, response.as_mut_ptr() as u64);
    let unknown = attribute(77, 0, 0);
    let query = |attributes: &[_]| {
        raw.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, RDMA_DRIVER_MLX5, attributes)
    };
    assert_eq!(query(&[port, out, ib_uverbs_attr { flags: 0, ..unknown }]), Ok(()));
    assert_eq!(query(&[port, out, unknown]), Err(EPROTONOSUPPORT));
    assert_eq!(query(&[port]), Err(EINVAL));
    assert_eq!(query(&[port, port, out]), Err(EINVAL));
    assert_eq!(query(&[ib_uverbs_attr { len: 1, ..port }, out]), Err(EINVAL));
    assert_eq!(query(&[ib_uverbs_attr { data: 2, ..port }, out]), Err(EINVAL));
    assert_eq!(query(&[port, ib_uverbs_attr { data: 8, ..out }]), Err(EFAULT));
    assert_eq!(
        raw.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, RDMA_DRIVER_HNS, &[port, out]),
        Err(EINVAL)
    );
}

#[test]
fn an_old_kernel_lacks_the_newer_methods() {
    let (_bench, raw) = (Bench::new(), Raw::with_context());
    let answers = [Linux::V5_10, Linux::V6_12].map(|linux| {
        KERNEL.lock().unwrap().settings_mut().linux = linux;
        raw.method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, RDMA_DRIVER_MLX5, &[])
    });
    assert_eq!(answers, [Err(EPROTONOSUPPORT), Err(EINVAL)]);
}

#[test]
fn the_drivers_part_of_a_cq_is_checked() {
    let (bench, raw) = (Bench::new(), Raw::with_context());
    let buffer = bench.memory.at(0, 0) as u64;
    let good =
        mlx5_ib_create_cq { buf_addr: buffer, db_addr: buffer + 8192, cqe_size: 64, ..Default::default() };
    let create = |cqe, driver: mlx5_ib_create_cq| {
        let core = ib_uverbs_create_cq { cqe, comp_channel: -1, ..Default::default() };
        raw.create(IB_USER_VERBS_CMD_CREATE_CQ, &core, &driver, 16).map(|response| response[1])
    };
    assert_eq!([create(16, good), create(1 << 22, good)], [Ok(31), Err(EINVAL)]);
    for (request, error) in [
        (mlx5_ib_create_cq { cqe_size: 32, ..good }, EINVAL),
        (mlx5_ib_create_cq { flags: 8, ..good }, EINVAL),
        (mlx5_ib_create_cq { reserved1: 1, ..good }, EINVAL),
        (mlx5_ib_create_cq { buf_addr: buffer + 32, ..good }, EINVAL),
        (mlx5_ib_create_cq { buf_addr: 4096, ..good }, EFAULT),
        (mlx5_ib_create_cq { db_addr: 0, ..good }, EFAULT),
        (
            mlx5_ib_create_cq {
                flags: MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX as u16,
                uar_page_index: 999,
                ..good
            },
            EINVAL,
        ),
    ] {
        assert_eq!(create(15, request), Err(error), "{request:?}");
    }
}

#[test]
fn the_drivers_part_of_a_qp_is_checked() {
    let (bench, raw) = (Bench::new(), Raw::with_context());
    let (buffer, pd_handle) =
        (bench.memory.at(0, 0) as u64, raw.ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8).unwrap()[0]);
    let cq =
        mlx5_ib_create_cq { buf_addr: buffer, db_addr: buffer + 8192, cqe_size: 64, ..Default::default() };
    let core = ib_uverbs_create_cq { cqe: 15, comp_channel: -1, ..Default::default() };
    let cq = raw.create(IB_USER_VERBS_CMD_CREATE_CQ, &core, &cq, 16).unwrap()[0];
    let create = |max_recv_wr, driver: mlx5_ib_create_qp| {
        let (send_cq_handle, recv_cq_handle, qp_type) = (cq, cq, IB_UVERBS_QPT_RC as u8);
        let core = ib_uverbs_create_qp {
            pd_handle,
            send_cq_handle,
            recv_cq_handle,
            qp_type,
            max_recv_wr,
            ..Default::default()
        };
        raw.create(IB_USER_VERBS_CMD_CREATE_QP, &core, &driver, 64).map(drop)
    };
    let good = mlx5_ib_create_qp {
        buf_addr: buffer,
        db_addr: buffer + 8192,
        sq_wqe_count: 16,
        uidx: 0xff_ffff,
        ..Default::default()
    };
    let receiving = mlx5_ib_create_qp { rq_wqe_count: 16, rq_wqe_shift: 4, ..good };
    assert_eq!([create(0, good), create(16, receiving)], [Ok(()); 2]);
    for (max_recv_wr, request) in [
        (0, mlx5_ib_create_qp { sq_wqe_count: 24, ..good }),
        (0, mlx5_ib_create_qp { rq_wqe_shift: 4, ..good }),
        (0, mlx5_ib_create_qp { uidx: 0, ..good }),
        (0, mlx5_ib_create_qp { flags: 1 << 30, ..good }),
        (0, mlx5_ib_create_qp { flags: MLX5_QP_FLAG_BFREG_INDEX | MLX5_QP_FLAG_UAR_PAGE_INDEX, ..good }),
        (0, mlx5_ib_create_qp { reserved: 1, ..good }),
        (0, receiving),
        (1 << 20, receiving),
    ] {
        assert_eq!(create(max_recv_wr, request), Err(EINVAL), "{request:?}");
    }
}

#[test]
fn a_static_rate_must_exist() {
    let bench = Bench::new();
    let create =
        |static_rate| errno(bench.pd.create_ah(&ibv_ah_attr { static_rate, ..bench.path.address })).map(drop);
    assert_eq!([0, 1, 2].map(create), [Ok(()), Err(EINVAL), Ok(())]);
}

#[test]
fn pages_that_were_pinned_for_reading_stay_so() {
    let (bench, raw) = (Bench::new(), Raw::with_context());
    let (start, pd_handle) =
        (bench.memory.at(0, 0) as u64, raw.ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8).unwrap()[0]);
    let region = ib_uverbs_reg_mr { start, hca_va: start, length: 64, pd_handle, ..Default::default() };
    let mr_handle = raw.create(IB_USER_VERBS_CMD_REG_MR, &region, &(), 12).unwrap()[0];
    let change = |flags| {
        let access_flags = IBV_ACCESS_LOCAL_WRITE;
        let request = ib_uverbs_rereg_mr {
            mr_handle,
            flags,
            start,
            hca_va: start,
            length: 64,
            access_flags,
            ..Default::default()
        };
        raw.create(IB_USER_VERBS_CMD_REREG_MR, &request, &(), 8).map(drop)
    };
    assert_eq!(change(IBV_REREG_MR_CHANGE_ACCESS), Err(libc::EACCES));
    assert_eq!(change(IBV_REREG_MR_CHANGE_ACCESS | IBV_REREG_MR_CHANGE_TRANSLATION), Ok(()));
}

#[test]
fn a_transition_takes_exactly_its_attributes() {
    let bench = Bench::new();
    for kind in [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD] {
        let qp = bench.pd.create_qp(&bench.spec(kind)).unwrap();
        assert_eq!(errno(qp.set_state(IBV_QPS_ERR)), Err(EINVAL));
        for (attributes, mask) in bench.path.transitions(kind, qp.number()) {
            for required in (1..21).map(|bit| 1 << bit).filter(|bit| mask & bit != 0) {
                assert_eq!(
                    errno(qp.modify(&attributes, mask ^ required)),
                    Err(EINVAL),
                    "{kind}: {required:#x}"
                );
            }
            assert_eq!(errno(qp.modify(&attributes, mask | IBV_QP_CAP)), Err(EINVAL));
            qp.modify(&attributes, mask).unwrap();
        }
    }
}

#[test]
fn locked_memory_is_limited_and_given_back() {
    let bench = Bench::new();
    let limit = |bytes| KERNEL.lock().unwrap().settings_mut().memlock = bytes;
    let register = || errno(bench.pd.register_new(3 << 20, ALL_ACCESS));
    limit(4 << 20);
    let first = register();
    let outcomes = [register().map(drop), first.map(drop), register().map(drop)];
    limit(0);
    let forbidden = register().map(drop);
    limit(u64::MAX);
    assert_eq!((outcomes, forbidden), ([Err(ENOMEM), Ok(()), Ok(())], Err(EPERM)));
}

#[test]
fn closing_the_device_destroys_what_is_left() {
    let _bench = Bench::new();
    let pds = || KERNEL.lock().unwrap().fabric().pds.iter().count();
    let (before, raw) = (pds(), Raw::with_context());
    raw.ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8).unwrap();
    let copy = raw.0.try_clone().unwrap();
    drop(raw);
    assert_eq!(pds(), before + 1);
    drop(copy);
    assert_eq!(pds(), before);
}
