//! The kernel side of hip08 and hip09 refuses what Linux's `hns_roce` refuses, and answers as each release does.

#[path = "../common/raw.rs"]
mod raw;

use std::os::fd::AsRawFd;
use std::sync::{LazyLock, Mutex, MutexGuard};

use ferroce_emulator::fabric::{Linux, Settings};
use ferroce_emulator::hold;
use ferroce_emulator::{Kernel, model};
use ferroce_kernel_abi::hns::*;
use ferroce_kernel_abi::uverbs::*;
use ferroce_preload as _;
use ferroce_verbs::Buffer;
use ferroce_verbs::abi::*;
use libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP, EPROTONOSUPPORT};
use raw::*;
use zerocopy::IntoBytes;

const ON_HIP08: u32 = 0;
const ON_HIP09: u32 = 1;
const BUFFER_BYTES: usize = 1 << 20;
const ALL_CONFIG: u32 = HNS_ROCE_EXSGE_FLAGS | HNS_ROCE_RQ_INLINE_FLAGS | HNS_ROCE_CQE_INLINE_FLAGS;

static KERNEL: LazyLock<&Kernel> = LazyLock::new(|| {
    let kernel = Kernel::create(Settings { direct_wqe: true, ..Default::default() }).unwrap();
    for name in ["hip08", "hip09"] {
        let mut machine = kernel.lock().unwrap();
        let mut fabric = machine.topology();
        let device = fabric.add_bare_device(model::find(name).unwrap()).unwrap();
        let shape =
            ferroce_emulator::fabric::network::PortShape { netdev: Some(name.into()), ..Default::default() };
        fabric.add_port(device, &shape).unwrap();
        fabric.update_gids();
    }
    kernel.install();
    kernel
});

/// A context with a domain. Tests take turns, since the release of Linux is the fabric's.
struct Bench {
    raw: Raw,
    /// The driver's answer to `GET_CONTEXT`, in words.
    agreed: Vec<u32>,
    pd: u32,
    buffer: Buffer,
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    fn new(device: u32, linux: Linux) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = hold(&TURN);
        KERNEL.lock().unwrap().settings_mut().linux = linux;
        let (raw, request) =
            (Raw::open(device), hns_roce_ib_alloc_ucontext { config: ALL_CONFIG, reserved: 0 });
        let agreed = raw.ask(IB_USER_VERBS_CMD_GET_CONTEXT, request.as_bytes(), 40).unwrap().split_off(2);
        let pd = raw.ask(IB_USER_VERBS_CMD_ALLOC_PD, &[], 8).unwrap()[0];
        Self { raw, agreed, pd, buffer: Buffer::new(BUFFER_BYTES).unwrap(), _turn: turn }
    }

    fn address(&self) -> u64 {
        self.buffer.at(0, 0) as u64
    }

    fn good_cq(&self) -> hns_roce_ib_create_cq {
        hns_roce_ib_create_cq { buf_addr: self.address(), db_addr: self.address(), cqe_size: 32, reserved: 0 }
    }

    fn create_cq(&self, cqe: u32, driver: hns_roce_ib_create_cq) -> Answer<Vec<u32>> {
        let core = ib_uverbs_create_cq { cqe, comp_channel: -1, ..Default::default() };
        self.raw.create(IB_USER_VERBS_CMD_CREATE_CQ, &core, &driver, 24)
    }

    fn good_qp(&self) -> (ib_uverbs_create_qp, hns_roce_ib_create_qp) {
        let (cq, address) = (self.create_cq(1, self.good_cq()).unwrap()[0], self.address());
        let core = ib_uverbs_create_qp {
            pd_handle: self.pd,
            send_cq_handle: cq,
            recv_cq_handle: cq,
            qp_type: IB_UVERBS_QPT_RC as u8,
            max_send_wr: 64,
            max_recv_wr: 5,
            max_send_sge: 1,
            max_recv_sge: 3,
            ..Default::default()
        };
        let (buf_addr, db_addr, sdb_addr) = (address, address, address + 4);
        (
            core,
            hns_roce_ib_create_qp {
                buf_addr,
                db_addr,
                sdb_addr,
                log_sq_bb_count: 6,
                log_sq_stride: 6,
                ..Default::default()
            },
        )
    }

    fn create_qp(
        &self,
        core: ib_uverbs_create_qp,
        driver: hns_roce_ib_create_qp,
    ) -> Answer<(ib_uverbs_create_qp_resp, hns_roce_ib_create_qp_resp)> {
        use zerocopy::FromBytes;
        let words = self.raw.create(IB_USER_VERBS_CMD_CREATE_QP, &core, &driver, 48)?;
        let (core, rest) = FromBytes::read_from_prefix(words.as_bytes()).unwrap();
        Ok((core, FromBytes::read_from_bytes(rest).unwrap()))
    }

    /// Gives the SRQ's handle, its two sizes, a spare word, its number and its flags.
    fn create_srq(&self, max_wr: u32, max_sge: u32, que_addr: u64) -> Answer<Vec<u32>> {
        let core = ib_uverbs_create_srq { pd_handle: self.pd, max_wr, max_sge, ..Default::default() };
        let (buf_addr, db_addr, req_cap_flags) = (self.address(), self.address(), HNS_ROCE_SRQ_CAP_RECORD_DB);
        let driver = hns_roce_ib_create_srq { buf_addr, db_addr, que_addr, req_cap_flags, reserved: 0 };
        self.raw.create(IB_USER_VERBS_CMD_CREATE_SRQ, &core, &driver, 24)
    }

    fn map(&self, offset: u64, bytes: usize) -> Answer {
        // SAFETY: a new mapping, which is given up at once.
        unsafe {
            let file = self.raw.0.as_raw_fd();
            match libc::mmap(
                std::ptr::null_mut(),
                bytes,
                libc::PROT_WRITE,
                libc::MAP_SHARED,
                file,
                offset as i64,
            ) {
                libc::MAP_FAILED => errno(Err(std::io::Error::last_os_error())),
                start => errno(ferroce_verbs::check(libc::munmap(start, bytes))),
            }
        }
    }
}

#[test]
fn each_release_tells_what_it_knows_of_a_context() {
    // The size of a CQE, whether there is one of the SRQ table, the flags that were agreed, and the inline limit.
    for (device, linux, expected) in [
        (ON_HIP08, Linux::V6_12, (32, true, 0, 0)),
        (ON_HIP09, Linux::V6_12, (64, true, ALL_CONFIG, 1024)),
        (ON_HIP09, Linux::V6_1, (64, true, HNS_ROCE_EXSGE_FLAGS, 1024)),
        (ON_HIP09, Linux::V5_10, (64, false, 0, 0)),
    ] {
        let agreed = Bench::new(device, linux).agreed;
        assert_eq!((agreed[1], agreed[2] != 0, agreed[4], agreed[5]), expected, "{linux:?}");
    }
}

#[test]
fn the_oldest_release_lacks_commands_and_methods() {
    let answers = [Linux::V5_10, Linux::V6_1].map(|linux| {
        let bench = Bench::new(ON_HIP09, linux);
        let (core, driver) = bench.good_qp();
        let domain = ib_uverbs_open_xrcd { fd: u32::MAX, oflags: libc::O_CREAT as u32, ..Default::default() };
        [
            bench
                .create_qp(ib_uverbs_create_qp { qp_type: IB_UVERBS_QPT_UD as u8, ..core }, driver)
                .map(drop),
            bench.raw.create(IB_USER_VERBS_CMD_OPEN_XRCD, &domain, &(), 4).map(drop),
            bench.raw.method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, RDMA_DRIVER_HNS, &[]),
        ]
    });
    assert_eq!(
        answers,
        [[Err(EOPNOTSUPP), Err(EOPNOTSUPP), Err(EPROTONOSUPPORT)], [Ok(()), Ok(()), Err(EINVAL)]]
    );
}

#[test]
fn a_cq_is_checked() {
    let bench = Bench::new(ON_HIP09, Linux::V6_12);
    let (good, size) = (bench.good_cq(), |cqe, driver| bench.create_cq(cqe, driver).map(|answer| answer[1]));
    assert_eq!(
        [1, 64, 65, 0, 1 << 23].map(|cqe| size(cqe, good)),
        [Ok(63), Ok(63), Ok(127), Err(EINVAL), Err(EINVAL)]
    );
    for (request, error) in [
        (hns_roce_ib_create_cq { cqe_size: 128, ..good }, EINVAL),
        (hns_roce_ib_create_cq { buf_addr: good.buf_addr + 64, ..good }, EINVAL),
        (hns_roce_ib_create_cq { buf_addr: 4096, ..good }, ENOMEM),
        (hns_roce_ib_create_cq { db_addr: 0, ..good }, EFAULT),
    ] {
        assert_eq!(size(1, request), Err(error), "{request:?}");
    }
}

#[test]
fn a_qp_is_checked() {
    let bench = Bench::new(ON_HIP08, Linux::V6_12);
    let (core, driver) = bench.good_qp();
    let (granted, answer) =
        bench.create_qp(ib_uverbs_create_qp { max_inline_data: 100, ..core }, driver).unwrap();
    assert_eq!((granted.max_recv_wr, granted.max_recv_sge, granted.max_inline_data), (64, 4, 32));
    assert_eq!(answer.cap_flags, (HNS_ROCE_QP_CAP_RQ_RECORD_DB | HNS_ROCE_QP_CAP_SQ_RECORD_DB).into());
    for (request, error) in [
        (ib_uverbs_create_qp { qp_type: IB_UVERBS_QPT_UC as u8, ..core }, EOPNOTSUPP),
        (ib_uverbs_create_qp { qp_type: IB_UVERBS_QPT_UD as u8, ..core }, EOPNOTSUPP),
        (ib_uverbs_create_qp { max_send_sge: 65, ..core }, EINVAL),
        (ib_uverbs_create_qp { max_recv_sge: 129, ..core }, EINVAL),
        (ib_uverbs_create_qp { max_recv_wr: (1 << 15) + 1, ..core }, EINVAL),
    ] {
        assert_eq!(bench.create_qp(request, driver).map(drop), Err(error), "{request:?}");
    }
    let comp_mask = HNS_ROCE_CREATE_QP_MASK_CONGEST_TYPE.into();
    for (request, error) in [
        (hns_roce_ib_create_qp { log_sq_bb_count: 16, ..driver }, EINVAL),
        (hns_roce_ib_create_qp { log_sq_stride: 5, ..driver }, EINVAL),
        (hns_roce_ib_create_qp { log_sq_stride: 7, ..driver }, EINVAL),
        (hns_roce_ib_create_qp { buf_addr: 4096, ..driver }, ENOMEM),
        (hns_roce_ib_create_qp { sdb_addr: 0, ..driver }, EFAULT),
        (hns_roce_ib_create_qp { db_addr: 0, ..driver }, EFAULT),
        (hns_roce_ib_create_qp { comp_mask, cong_type_flags: 9, ..driver }, EINVAL),
        (
            hns_roce_ib_create_qp {
                comp_mask,
                cong_type_flags: HNS_ROCE_CREATE_QP_FLAGS_DIP.into(),
                ..driver
            },
            EOPNOTSUPP,
        ),
    ] {
        assert_eq!(bench.create_qp(core, request).map(drop), Err(error), "{request:?}");
    }
}

/// The kernel is not told the size of the buffer, and pins what it works out itself.
#[test]
fn inline_data_takes_room_in_the_buffer_from_linux_6_1_on() {
    for (linux, pages) in [(Linux::V6_12, 18), (Linux::V6_1, 18), (Linux::V5_10, 2)] {
        let bench = Bench::new(ON_HIP09, linux);
        let (core, driver) = bench.good_qp();
        let before = KERNEL.pinned_bytes().unwrap();
        let (answer, _) =
            bench.create_qp(ib_uverbs_create_qp { max_inline_data: 5000, ..core }, driver).unwrap();
        let pinned = KERNEL.pinned_bytes().unwrap() - before;
        let expected =
            (pages * u64::from(NIC_PAGE_BYTES)).next_multiple_of(rustix::param::page_size() as u64);
        assert_eq!((answer.max_inline_data, pinned), (1024, expected), "{linux:?}");
    }
}

#[test]
fn only_whole_windows_can_be_mapped() {
    let (bench, page) = (Bench::new(ON_HIP09, Linux::V6_12), rustix::param::page_size());
    let (core, driver) = bench.good_qp();
    let (qp, hns_roce_ib_create_qp_resp { dwqe_mmap_key: key, .. }) = bench.create_qp(core, driver).unwrap();
    assert_eq!([bench.map(0, page), bench.map(key, DIRECT_WINDOW_BYTES)], [Ok(()); 2]);
    assert_eq!(
        [bench.map(0, 2 * page), bench.map(key, 2 * DIRECT_WINDOW_BYTES), bench.map(2 * key, page)],
        [Err(EINVAL); 3]
    );
    bench.raw.ask(IB_USER_VERBS_CMD_DESTROY_QP, [qp.qp_handle, 0].as_bytes(), 4).unwrap();
    assert_eq!(bench.map(key, DIRECT_WINDOW_BYTES), Err(EINVAL));
}

#[test]
fn an_srq_is_sized_as_each_release_does() {
    for (linux, requests, flags, resize) in [
        (Linux::V6_12, 8, HNS_ROCE_RSP_SRQ_CAP_RECORD_DB, EOPNOTSUPP),
        (Linux::V6_1, 8, 0, EOPNOTSUPP),
        (Linux::V5_10, 15, 0, EINVAL),
    ] {
        let bench = Bench::new(ON_HIP09, linux);
        let answer = bench.create_srq(8, 3, bench.address()).unwrap();
        assert_eq!((answer[1], answer[2], answer[5]), (requests, 4, flags), "{linux:?}");
        let larger = ib_uverbs_modify_srq {
            srq_handle: answer[0],
            attr_mask: IBV_SRQ_MAX_WR,
            max_wr: 99,
            ..Default::default()
        };
        assert_eq!(bench.raw.write(IB_USER_VERBS_CMD_MODIFY_SRQ, larger.as_bytes(), 0), Err(resize));
        let refusals =
            [(8, 0, bench.address()), (8, 65, bench.address()), (1 << 16, 1, bench.address()), (8, 1, 0)];
        let refusals =
            refusals.map(|(requests, sges, order)| bench.create_srq(requests, sges, order).map(drop));
        assert_eq!(refusals, [EINVAL, EINVAL, EINVAL, ENOMEM].map(Err));
    }
}

#[test]
fn the_driver_has_fewer_transitions_than_verbs() {
    let bench = Bench::new(ON_HIP09, Linux::V6_12);
    let (core, driver) = bench.good_qp();
    let (qp, _) =
        bench.create_qp(ib_uverbs_create_qp { qp_type: IB_UVERBS_QPT_UD as u8, ..core }, driver).unwrap();
    for (state, mask, expected) in [
        (IBV_QPS_RESET, 0, Err(EINVAL)),
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, Ok(())),
        (IBV_QPS_RTR, 0, Ok(())),
        (IBV_QPS_RTS, IBV_QP_SQ_PSN, Ok(())),
        (IBV_QPS_SQD, 0, Err(EINVAL)),
        (IBV_QPS_ERR, 0, Ok(())),
        (IBV_QPS_ERR, 0, Ok(())),
        (IBV_QPS_RESET, 0, Ok(())),
    ] {
        let (qp_handle, qp_state, attr_mask) = (qp.qp_handle, state as u8, mask | IBV_QP_STATE);
        let change =
            ib_uverbs_modify_qp { qp_handle, qp_state, attr_mask, port_num: 1, ..Default::default() };
        assert_eq!(
            bench.raw.write(IB_USER_VERBS_CMD_MODIFY_QP, change.as_bytes(), 0),
            expected,
            "to {state}"
        );
    }
}

#[test]
fn a_region_is_refused_with_the_errno_of_the_release() {
    for (linux, paging) in [(Linux::V6_12, EOPNOTSUPP), (Linux::V6_1, EINVAL)] {
        let bench = Bench::new(ON_HIP08, linux);
        let register = |start, access_flags| {
            let region = ib_uverbs_reg_mr {
                start,
                hca_va: start,
                length: 64,
                pd_handle: bench.pd,
                access_flags,
                ..Default::default()
            };
            bench.raw.create(IB_USER_VERBS_CMD_REG_MR, &region, &(), 12).map(drop)
        };
        let answers = [
            register(bench.address(), 0),
            register(4096, 0),
            register(bench.address(), IBV_ACCESS_ON_DEMAND),
        ];
        assert_eq!(answers, [Ok(()), Err(ENOMEM), Err(paging)]);
    }
}
